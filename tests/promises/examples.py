"""Makes the stored examples of a release: python -m tests.promises.examples FOLDER

A folder is made once, and never changed. The text is the tests' own.
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

import attribution
import prism
import training
from prism.compute.runtime import Runtime
from prism.data.corpus import Corpus
from prism.errors import Interrupted
from prism.run import Run
from tests import chat_world, tuned_world, world
from training.job import train_on

EXAMPLES = Path(__file__).with_name("stored")
QUESTION = ("The fox walked to the", " river.")
SETTINGS = {
    "tokens": 120 * 6 * 16,
    "data.vocabulary": 4096,
    "model.width": 16,
    "head.prototypes": 16,
    "optimizer.epsilon": 1e-8,
    "optimizer.learning_rate": 1e-2,
    "polish.tokens": 1000,
    "log.every_steps": 60,
}
OPERATIONS = [
    {"type": "scale", "prototypes": [0, 1, 2, 3], "factor": 0.5},
    {"type": "boost", "prototypes": [4], "amount": 0.1},
    {"type": "clamp", "prototypes": [5], "least": 0.05, "most": 0.1},
    {"type": "hand_over", "prototypes": [6, 7, 8], "strength": 1.5},
    {"type": "repel", "prototypes": [9, 10], "start": -0.5, "full": 0.5, "strength": 0.3},
    {"type": "gains", "gains": {11: 0.2}, "boosts": {12: 0.1}, "baseline": 0.1, "residual": -0.1},
    {"type": "links", "sources": [0, 13], "targets": [14, 15], "amounts": [0.5, -0.5]},
    {"type": "length_bonus", "amount": 0.5},
    {
        "type": "withhold",
        "prototypes": [1, 2],
        "starts": [0.0, 0.1],
        "weights": [1.0, -1.0],
        "direction": [0.1, -0.1] * 8,
        "offset": 0.5,
        "tokens": list(range(60, 260, 2)),
        "penalty": 2.0,
        "push": 0.1,
    },
]


def make():
    """In the current folder, so that no path outside it is written down."""
    stories = world.stories(16)
    training.prepare(stories, "corpus", vocabulary=290, holdout=0.2)
    config = world.small_config(SETTINGS)
    training.train(config, "corpus", "run")
    more = training.prepare(world.stories(3, 1), "run/evidence/more", tokenizer="run", holdout=0)
    attribution.build_index("run", code_bytes=8)
    attribution.build_index("run", add=more.path)
    attribution.label("run", corrections={3: {"label": "a place", "category": "places"}})
    prism.Edit.of(prism.load("run"), OPERATIONS, {"by": "a test"}).save("edit.json")
    prism.export("run", "exported", ["edit.json"])

    # The other architecture, the other form, and a run with ancestors.
    brief = {"tokens": 4 * 6 * 16, "polish.tokens": 0, "model.architecture": "gpt2"}
    paper = world.small_config(SETTINGS | brief | {"head.form": "paper", "model.width": 8})
    with suppress(Interrupted):
        run, ranks = Run("unfinished"), Runtime(torch.device("cpu"))
        train_on(ranks, paper, "corpus", run, should_stop=lambda trainer: trainer.step == 2)
    training.train(paper, "corpus", "dense", changes={"model.dense": True})
    training.convert("dense", "corpus", "converted", changes={"polish.tokens": 400})
    without = {"polish.tokens": 400, "head.residual": False}
    training.convert("dense", "corpus", "no-residual", changes=without)
    chats = [{"question": f"The {name}?", "answer": "It ran."} for name in world.ANIMALS]
    training.train(config, "corpus", "parent", changes={"tokens": 960, "model.context": 40})
    training.train("parent", chats, "chat", changes={"epochs": 2, "lora.rank": 2})
    shutil.rmtree("parent")
    attribution.build_index("chat", code_bytes=8)
    make_declared()
    make_based()
    training.train("run", world.stories(3, 2), "memory", changes={"memory.active": 4}, memory=True)
    for pattern in (
        "*/curves.png",
        "run/checkpoints/*/*",
        "chat/checkpoints/*/*",
        "**/.lock",
        "*/.labels.lock",
    ):
        for path in list(Path().glob(pattern)):
            path.unlink()
    for path in Path().rglob("*.json"):
        if path.name in ("run.json", "index.json"):
            path.write_text(path.read_text().replace(str(Path.cwd()), "/elsewhere"))


def make_declared():
    """A model from elsewhere, in bf16, with a start token and a cap. Its index has shards."""
    shape = {"hidden_size": 16, "head_dim": 8, "num_hidden_layers": 1, "intermediate_size": 16}
    model, _ = chat_world.save_model(Path("source"), "gemma2", final_logit_softcapping=3.0, **shape)
    model.bfloat16().save_pretrained("source")
    changes = {"head.prototypes": 16, "head.active": 4, "hardware.precision": "fp32"}
    training.convert("source", chat_world.records(), "declared", changes=changes, trained_on=True)
    shutil.rmtree("source")
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        attribution.build_index("declared", code_bytes=8, shards=[one, other])
        # As a copy that follows links has them.
        for link in Path("declared/index").glob("segment-*/shard-*"):
            shard = link.resolve()
            link.unlink()
            shutil.copytree(shard, link)


def make_based():
    """A model from elsewhere with its base, and what fine-tuning changed."""
    shape = {"hidden_size": 16, "head_dim": 8, "num_hidden_layers": 2, "intermediate_size": 16}
    model, own = chat_world.save_model(Path("untuned"), **shape)
    changes = {"head.prototypes": 16, "head.active": 4, "hardware.precision": "fp32"}
    declared = {"trained_on": True, "base": "untuned", "tokenizer": own}
    tuned = tuned_world.tuned(model, own, 200)
    training.convert(tuned, chat_world.records(), "based", changes=changes, **declared)
    shutil.rmtree("untuned")
    attribution.build_index("based", code_bytes=8)


def readings(folder):
    """What the examples hold, as users would read it. It changes them, so give a copy."""

    def logits(lm):
        tokens = lm.explain(*QUESTION).tokens
        return [[t.token, t.logit, t.baseline, t.residual, t.edit] for t in tokens]

    lm, attributor = prism.load(folder / "run"), attribution.Attributor.open(folder / "run")
    found = attributor.attribute(*QUESTION, by="document", top=3, exhaustive=True)
    resumed = training.train(
        folder / "unfinished/config.yaml", folder / "corpus", folder / "unfinished"
    )
    corpus = Corpus(folder / "corpus")
    later = {}
    if (folder / "chat").exists():
        asked = attribution.Attributor.open(folder / "chat").attribute(
            "The owl?", "It ran.", chat=True
        )
        later["chat"] = [
            [s.id, s.score, s.text, list(map(list, s.with_loss))] for s in asked.sources
        ]
        declared = attribution.Attributor.open(folder / "declared")
        asked = declared.attribute("The owl?", "It ran to the river.", chat=True)
        later["declared"] = [[s.id, s.score, s.declared] for s in asked.sources]
        later["capped"] = logits(declared.lm)
        later["no residual"] = logits(prism.load(folder / "no-residual"))
    if (folder / "memory").exists():
        asked = attribution.Attributor.open(folder / "memory").attribute(*QUESTION)
        later["nats"] = [asked.gain, [[s.id, s.nats] for s in asked.sources + asked.opposing]]
        later["without"] = logits(prism.load(folder / "memory").without("id=story-2-1"))
        less = training.forget(folder / "memory", folder / "less", where="id=story-2-1")
        [record] = less["receipt"]["records"]
        later["forgotten"] = [record["id"], record["loss_before"], record["loss_in_base"]]
        # Its prototypes are known by hashes of their text, which must never be made another way.
        kept = prism.load(folder / "less").model.memory.keys
        later["kept keys"] = [len(kept), float(kept.sum())]
    if (folder / "based").exists():
        asked = attribution.Attributor.open(folder / "based").attribute(
            chat_world.records()[0]["messages"], by="document", top=2
        )
        later["change"] = [asked.method, asked.gain, [[s.id, s.score] for s in asked.sources]]
    return later | {
        "documents": [[one.id, one.text, one.metadata["kind"]] for one in corpus],
        "logits": logits(lm),
        "edited": logits(lm.with_edits(folder / "edit.json")),
        "exported": logits(prism.load(folder / "exported")),
        "converted": logits(prism.load(folder / "converted")),
        "resumed": [resumed["steps"], resumed["loss"], logits(prism.load(folder / "unfinished"))],
        "sources": [[s.id, s.score, s.text, s.times_trained] for s in found.sources],
        "evidence": [[s.id, s.score, s.text] for s in found.evidence],
        "neighbourhoods": [[card.id, card.size] for card in attributor.prototypes(top=16)],
        "categories": sorted(map(list, attribution.label(folder / "run")["categories"].items())),
    }


if __name__ == "__main__":
    home = Path(sys.argv[1]).absolute()
    home.mkdir(parents=True)
    os.chdir(home)
    make()
    with tempfile.TemporaryDirectory() as scratch:
        read = readings(Path(shutil.copytree(home, Path(scratch, "copy"))))
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in read.items())
    (home / "readings.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
