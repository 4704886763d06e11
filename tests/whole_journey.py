"""Every operation once, on the default device, printing numbers that should not depend on it."""

import json
import sys
from pathlib import Path
from unittest.mock import patch


def journey(run, out):
    import torch

    import attribution
    import prism
    import training
    from attribution.explorer.explorer import Explorer
    from prism.model.folder import place
    from tests import world

    stories, found = world.stories(40), {}
    changes = {"polish.tokens": 200, "head.dead_after_tokens": 1, "head.reseed_every_steps": 4}
    changes["head.residual"] = has_residual = prism.load(run).model.config.residual
    config = world.small_config(changes | {"hardware.micro_batch_rows": 4})
    found["train"] = training.train(config, stories, out / "trained")["loss"]
    training.train(config, stories, out / "dense", changes={"model.dense": True})
    found["convert"] = training.convert(out / "dense", stories, out / "converted")["loss"]
    found["index"] = attribution.build_index(out / "converted")["tokens"]

    chats = [{"prompt": f"The {name}", "completion": " ran."} for name in world.ANIMALS]
    changes = {"epochs": 1, "lora.rank": 2, "polish.passes": 1}
    found["lora"] = training.train(out / "converted", chats, out / "chat", changes=changes)[
        "training_text_loss"
    ]
    spread = place(
        prism.load(run, device="cpu").model, [torch.device("cpu"), prism.load(run).model.device]
    )
    found["two devices"] = spread(torch.tensor([[0, 5, 7]])).logits.std().item()

    lm, question = prism.load(run), world.FACTS["Quelm"]
    operations = [
        {"type": "hand_over", "prototypes": [1, 2], "strength": 1},
        {"type": "repel", "prototypes": [3, 4], "start": 0, "full": 0.5, "strength": 1},
        {"type": "clamp", "prototypes": [5], "least": 0.1},
        {"type": "gains", "gains": {6: 0.5}, "residual": 0.1},
    ]
    edit = prism.Edit.of(lm, operations)
    edited = lm.with_edits(edit)
    found["generate"] = len(edited.generate("The fox", max_new_tokens=4, seed=0))
    found["explain"] = edited.explain(*question).tokens[0].logit
    found["transformers"] = lm.model.generate(
        torch.tensor([[0, 5]], device=lm.model.device), max_new_tokens=2
    ).tolist()[0][-1]
    attributor = attribution.Attributor.open(run).with_edits(edit)
    for method in ("profile", "influence", "curvature", "similarity"):
        found[method] = attributor.attribute(*question, method=method).sources[0].score
    found["card"] = attributor.card(attributor.prototypes(top=1)[0].id).contexts[0].cosine
    bank = Explorer(run).bank
    for mode in ("word", "meaning", "example"):
        found[mode] = bank.search("fox", mode)[0]["id"]
    attribution.trace_page(run, *question).save(out / "page.html")

    few = {"text_tokens": 300}
    suppressed = attribution.suppress(run, where={"kind": "fact"}, samples=2, **few)
    found["suppress"] = suppressed.report["behaviour"]["rise"]
    task = training.read_task(world.animal_questions(50, 0))
    report = attribution.calibrate(run, task, template="{context}", most_damage=0.99, **few).report
    found["calibrate"] = report["before"]["plain"]
    traced = attribution.trace_edit(run, edit, task=task, item=1, template="{context}")
    found["trace"] = traced["corrections"][0]["lead_after"]
    measured = training.evaluate(run, tasks=[world.animal_questions(4, 0)], edits=[edit])
    found["evaluate"] = measured["prototype_loss"]
    sizes = {"rows": 8, "queries": 4, "halves": 8, "row_tokens": 8}
    retrain = training.retrainer(run, from_scratch=True, passes=1)
    found["validate"] = attribution.validate(run, retrain, **sizes)["query_loss_after"]
    found["scan"] = attribution.scan(run, top=1)["documents"][0]["score"]
    more = training.prepare(stories, out / "more", tokenizer=str(run), holdout=0)
    chosen = attribution.select(run, [("The fox", " ran")], out / "kept.jsonl", top=1, data=more)
    found["select"] = chosen["documents"][0]["share"]
    attribution.build_index(out / "trained")
    replay = training.replayer(out / "trained")
    found["prove"] = attribution.prove(out / "trained", replay, "The fox", " ran", draws=1)["loss"]
    if has_residual:
        prism.export(run, out / "backbone", backbone=True)
    prism.export(run, out / "exported", [edit])
    found["export"] = prism.load(out / "exported").explain(*question).tokens[0].logit
    if has_residual:
        found |= with_a_memory(run, out) | with_a_base(out / "backbone", out / "elsewhere")
    return lm.model.device.type, found


def with_a_memory(base, out):
    """One step, since a row is rounded to four bits, and later steps would magnify a tie."""
    import attribution
    import prism
    import training
    from tests import world

    run, [story, other] = out / "memory", world.stories(2, 7)
    question = story["text"][:12], story["text"][12:]
    found = {
        "memory": training.train(base, [story], run, changes={"epochs": 1}, memory=True)[
            "training_text_loss"
        ]
    }
    attributor = attribution.Attributor.open(run)
    edit = prism.Edit.clamp(attributor.lm, [1, 2], least=0.1)
    found["nats"] = attributor.with_edits(edit).attribute(*question).gain
    found["memory's card"] = attributor.card(1).contexts[0].cosine
    found["memory's explain"] = attributor.lm.explain(question[0], " the").tokens[0].logit
    training.train(run, [other], out / "added", memory=True)
    without = prism.load(out / "added").without({"id": other["id"]})
    found["without"] = len(without.sample("The", 2, max_new_tokens=2))
    found["forget"] = len(
        training.forget(out / "added", out / "less", where={"id": other["id"]})["forgotten"]
    )
    return found


def with_a_base(base, out):
    """Adam magnifies rounding, so of unlearning only the loss before it is compared."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import attribution
    import training
    from tests import tuned_world, world
    from training.finetune import unlearning

    stories = world.stories(6, 11)
    model, own = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    each = [own(one["text"], return_tensors="pt").input_ids for one in stories]
    tuned_world.fit(model, lambda: sum(model(ids, labels=ids).loss for ids in each), 3, 1e-3)
    for part in (model, own):
        part.save_pretrained(out / "model")
    run, declared = out / "run", {"trained_on": True, "base": str(base)}
    training.convert(out / "model", stories, run, changes=tuned_world.QUICK, **declared)
    attribution.build_index(run)
    text = stories[0]["text"]
    result = attribution.Attributor.open(run).attribute(text[:12], text[12:], by="document")
    with patch.object(unlearning, "FEWEST_STEPS", 2):
        receipt = training.forget(run, out / "cured", where={"id": stories[0]["id"]})["receipt"]
    return {
        "gain": result.gain,
        "change": len(result.sources),
        "unlearning": receipt["records"][0]["loss_before"],
    }


if __name__ == "__main__":
    from tests import pretend_device

    pretend_device.install()
    print(json.dumps(journey(*map(Path, sys.argv[1:]))))
