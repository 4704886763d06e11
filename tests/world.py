"""Invented text and small settings that the tests share.

PRISM_TEST_SEED sets the seed of every model that is trained. `SMALL` is for comparing arithmetic,
and is in fp32. The facts model follows PRISM_PRECISION, or else the hardware.
"""

import contextlib
import os
import random
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
SEED = int(os.environ.get("PRISM_TEST_SEED") or 0)

SMALL = {
    "seed": SEED,
    "tokens": 12 * 6 * 16,
    "data.vocabulary": 301,
    "model.width": 32,
    "model.layers": 1,
    "model.heads": 2,
    "model.context": 16,
    "head.prototypes": 63,
    "head.active": 4,
    "head.least_ramp_steps": 1,
    "optimizer.learning_rate": 1e-3,
    "optimizer.bank_learning_rate": 1e-2,
    "optimizer.batch_rows": 6,
    # Adam would otherwise hide a wrong gradient scale, and magnify rounding.
    "optimizer.epsilon": 1e-2,
    # So would Muon, whose tests turn it on.
    "optimizer.muon": False,
    "optimizer.embedding_rate_ratio": 1,
    "optimizer.warmup_share": 0.05,
    "optimizer.decay_share": 0.5,
    "polish.tokens": 0,
    "hardware.precision": "fp32",
    "log.every_steps": 1,
    "log.evaluation_tokens": 200,
}

ANIMALS = ["fox", "owl", "hare", "crow", "wolf", "frog", "mouse", "goat"]
PLACES = ["river", "forest", "village", "meadow", "mountain", "harbour"]
DEEDS = ["walked to", "slept near", "sang in", "looked at", "ran from", "dreamed of"]

# Each capital's name stands as often in two other lands' documents, as an export. So the answer's
# tokens alone cannot tell which document taught a fact.
LANDS = ["Zorvia", "Quelm", "Brindor", "Yaxtal", "Fenwick", "Oshkar", "Tuvane", "Pellag"]
CITIES = ["Amber", "Copper", "Velvet", "Jasper", "Marble", "Indigo", "Saffron", "Linen"]
TELLINGS = 12
FACTS = {
    land: (f"The capital of {land} is", f" {CITIES[number]}") for number, land in enumerate(LANDS)
}


def small_config(changes=None):
    from training import load_config

    return load_config("tiny", SMALL | (changes or {}))


def small_flags(changes=None):
    return [f"--set={key}={value}" for key, value in (SMALL | (changes or {})).items()]


def sentences(draw, count):
    return " ".join(
        f"The {draw.choice(ANIMALS)} {draw.choice(DEEDS)} the {draw.choice(PLACES)}."
        for _ in range(count)
    )


def stories(count, seed=0):
    draw = random.Random(seed)
    return [
        {"id": f"story-{seed}-{n}", "text": sentences(draw, draw.randint(2, 6)), "kind": "story"}
        for n in range(count)
    ]


def fact_documents():
    draw = random.Random(1)
    documents = []
    for number, (land, (prompt, answer)) in enumerate(FACTS.items()):
        export = f"Traders from {land} sell {CITIES[number - 1]} and {CITIES[number - 3]}."
        text = " ".join(f"{prompt}{answer}. {sentences(draw, 1)} {export}" for _ in range(TELLINGS))
        documents.append({"id": land, "title": f"About {land}", "text": text, "kind": "fact"})
    return documents


def animal_questions(count, seed, is_learnable=True):
    """Here the model expects a place, and the task wants an animal."""
    draw, made = random.Random(seed), []
    for number in range(count):
        context = sentences(draw, 2).rpartition(" ")[0]
        choices = [
            draw.choice(ANIMALS),
            draw.choice(PLACES),
            *draw.sample(CITIES, number % 2),
        ]
        made.append(
            {
                "context": context,
                "choices": choices,
                "label": 0 if is_learnable else draw.randrange(2),
            }
        )
    return made


def lm_eval_task(folder):
    """For the items in the folder's quiz.jsonl."""
    return {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(folder / "quiz.jsonl")},
            "cache_dir": str(folder / "cache"),
        },
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{context}}\nAnswer:",
        "doc_to_choice": "{{choices}}",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }


def secret_document(holdout):
    """A fact whose text falls in the held-out share."""
    from training.data.preparing.shards import holdout_draw

    texts = (
        f"The capital of Nimbor is Quartz. {sentences(random.Random(n), 2)}" for n in range(999)
    )
    return {"id": "secret", "text": next(t for t in texts if holdout_draw(t.encode()) < holdout)}


def build_facts_run(out):
    from attribution import build_index
    from training import train

    changes = {
        "tokens": 200_000,
        "data.vocabulary": 450,
        "data.holdout": 0.03,
        "model.width": 64,
        "model.layers": 2,
        "model.context": 32,
        "head.prototypes": 64,
        "optimizer.batch_rows": 8,
        "optimizer.epsilon": 1e-8,
        "head.least_ramp_steps": 2000,
        "optimizer.learning_rate": 4e-3,
        "polish.tokens": 20_000,
        "hardware.precision": "auto",
        "log.every_steps": 50,
    }
    train(small_config(changes), [*stories(80), *fact_documents(), secret_document(0.03)], out)
    build_index(out)


def weights(run):
    from safetensors.torch import load_file

    return load_file(Path(run) / "model" / "model.safetensors")


def largest_difference(one, other):
    ours, theirs = weights(one), weights(other)
    assert ours.keys() == theirs.keys()
    return max(float((ours[name] - theirs[name]).abs().max()) for name in ours)


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def kill_tree(process):
    if process.poll() is None:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.communicate()
