"""The small chat model, fine-tuned by plain transformers and peft, and converted with its base."""

import torch
from peft import LoraConfig, get_peft_model

from attribution import build_index
from tests import chat_world, world
from training import convert

QUICK = chat_world.QUICK | {"polish.least_steps": 4, "polish.passes": 1}


def log_probabilities(model, own, messages):
    """Of the last answer's tokens, and of the one that ends it."""
    batch = chat_world.labelled(own, messages)
    logs = model(input_ids=batch["input_ids"]).logits[0, :-1].log_softmax(-1)
    labels = batch["labels"][0, 1:]
    return logs[labels >= 0].gather(1, labels[labels >= 0, None])[:, 0]


def fit(model, loss, steps, rate):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate)
    for _ in range(steps):
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def tuned(model, own, steps=60, **adapter):
    """With an adapter of these settings, or else in full."""
    torch.manual_seed(world.SEED)
    model = get_peft_model(model, LoraConfig(**adapter)) if adapter else model
    each = [chat_world.labelled(own, one["messages"]) for one in chat_world.records()]
    batch = {
        name: torch.nn.utils.rnn.pad_sequence([one[name][0] for one in each], True, padding)
        for name, padding in (("input_ids", 1), ("labels", -100))
    }
    return fit(model, lambda: model(**batch).loss, steps, 2e-2 if adapter else 5e-3)


def build(out):
    """A folder with `base`, the `model` that was tuned from it in full, and its indexed `run`."""
    model, own = chat_world.save_model(out / "base")
    tuned(model, own).save_pretrained(out / "model")
    own.save_pretrained(out / "model")
    declared = {"trained_on": True, "base": str(out / "base")}
    convert(out / "model", chat_world.records(), out / "run", changes=QUICK, **declared)
    build_index(out / "run")
