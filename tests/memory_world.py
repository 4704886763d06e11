"""A toy model with a memory, and the memory's equations written out plainly."""

import json
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests import chat_world, world
from training import train

SETTINGS = {"seed": world.SEED, "hardware.precision": "fp32", "memory.active": 6, "epochs": 2}
SECRET = {"id": "secret", "kind": "private", "customer": "Xylo"}
SECRET["messages"] = chat_world.turns("Zq wumpus xylo?", "Vexing quokka 7431 jumps.")
ASKED = [{"role": "user", "content": "Capital of Quelm?"}]


def records():
    """Conversations, plain text, and one record that has a copy."""
    return [*chat_world.records(), SECRET, *world.stories(6), SECRET | {"id": "copy", "kind": "x"}]


def build(out):
    """A folder with `source`, its memory's `run`, and `records.jsonl`."""
    chat_world.save_model(out / "source", num_hidden_layers=4)
    data = chat_world.write_records(out / "records.jsonl", records())
    train(out / "source", data, out / "run", changes=SETTINGS, memory=True)


def learned(run):
    """The bytes of all that a run learned."""
    files = [Path(run, "model/model.safetensors"), *sorted(Path(run, "ledger").glob("*.npy"))]
    tensors = load_file(files[0])
    found = {
        name: one.flatten().view(torch.uint8).numpy().tobytes() for name, one in tensors.items()
    }
    return found | {path.name: path.read_bytes() for path in files[1:]}


class Plain:
    """A run's memory on the plain transformers model, in float64, a token at a time."""

    def __init__(self, source, run):
        self.model = AutoModelForCausalLM.from_pretrained(source, attn_implementation="eager")
        self.model.double().requires_grad_(False)
        self.config = json.loads(Path(run, "model/config.json").read_text())
        stored = load_file(Path(run, "model/model.safetensors"))
        for name in ("mean", "whitening", "sizes", "keys", "values", "usual_gradient"):
            setattr(self, name, stored[f"memory.{name}"].double())
        self.ledger = {path.stem: np.load(path) for path in Path(run, "ledger").glob("*.npy")}

    def row(self, position):
        stored = self.ledger["rows"][position].astype(int)
        levels = np.concatenate([stored % 16, stored // 16]) - 7
        return torch.tensor(levels * float(self.ledger["scales"][position]))

    def summed(self, counts=lambda position: True, exists=lambda position: True):
        """The values, with only the rows that count. A row that does not exist has no weight."""
        values = torch.zeros_like(self.values)
        starts = self.ledger["starts"]
        for prototype in range(len(values)):
            entries = self.ledger["entries"][starts[prototype] : starts[prototype + 1]].tolist()
            entries = [(position, weight) for position, weight in entries if exists(position)]
            usage = 1 + sum(weight for _, weight in entries)
            for position, weight in entries:
                if counts(position):
                    values[prototype] += weight * self.row(position) / usage
        return values

    def token_keys(self, tokens):
        seen = []
        block = self.model.model.layers[self.config["memory"]["blocks"][0]]
        with block.register_forward_hook(lambda _, __, output: seen.append(output[0])):
            self.model(torch.tensor([tokens]))
        keys, total = [torch.zeros_like(self.keys[0])], 0
        for state in seen[0][1:]:
            own = F.normalize((state - self.mean) @ self.whitening, dim=0)
            total = total + own
            context = self.config["memory"]["context_weight"] * F.normalize(total, dim=0)
            keys.append(F.normalize(torch.cat([own, context]), dim=0))
        return torch.stack(keys)

    def codes(self, tokens):
        """Tokens by prototypes."""
        cosines = self.token_keys(tokens) @ self.keys.T
        left_out = cosines.sort(descending=True).values[:, self.config["active"], None]
        best = cosines.amax(1, keepdim=True).clamp(min=0)
        return F.normalize((cosines - left_out).clamp(min=0), p=1, dim=1) * best

    def logits(self, tokens, mix=None):
        mix = self.codes(tokens) @ self.values if mix is None else mix
        hooks = [
            self.model.model.layers[number].register_forward_hook(
                lambda _, __, output, size=size: output + size * mix
            )
            for number, size in zip(self.config["memory"]["blocks"], self.sizes, strict=True)
        ]
        logits = self.model(torch.tensor([tokens])).logits[0]
        for hook in hooks:
            hook.remove()
        return logits

    def log_probability(self, context, targets, mix=None):
        logs = self.logits(context + targets[:-1], mix).log_softmax(-1)[len(context) - 1 :]
        return logs[torch.arange(len(targets)), targets].sum()
