"""Tracing an edit: the prototypes that it moves, and the text behind a corrected answer."""

import os
import re
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from attribution.attributor import Attributor
from attribution.cards import contexts_near
from attribution.controllers.task_states import TaskStates
from attribution.index.search import Index
from attribution.sample_text import TEXT_TOKENS, check_settings, ordinary_text
from prism import limits
from prism.compute.runtime import Runtime
from prism.data.tasks import Task, requests
from prism.edits.edit import Edit, GivenEdit, as_edits
from prism.edits.editor import Editor
from prism.errors import PrismError, arg
from prism.inference.explain import signature_tokens
from prism.inference.lm import LanguageModel, load
from prism.run import Run

_CONTEXTS = 2
_SOURCES = 3
_PATH_STEPS = 16


class Tracer:
    """Without an index it still gives prototypes and signatures, and says what is missing."""

    def __init__(self, run: Run, lm: LanguageModel, edit: Edit, top: int = 5) -> None:
        self._lm = lm
        self._top = top
        self._editor = Editor(lm.model.frozen_bank(), edit.operations)
        self._index = Index.of(run, lm) if run.index_path.exists() else None
        self._attributor = Attributor(run, self._index).with_edits(edit) if self._index else None
        self.notes: list[str] = []
        if self._index is None:
            self.notes.append(f"To see the text behind each prototype, run: prism index {run.path}")

    @torch.no_grad()
    def moved(self, states_TD: Tensor) -> list[dict[str, Any]]:
        """The prototypes whose weight changes most over these states."""
        bank = self._editor.bank
        before_K, change_K = states_TD.new_zeros(2, len(bank.prototypes_KD))
        for part in states_TD.split(512):
            edited = self._editor.weights(part)
            before_K += edited.before_TK.sum(0) / len(states_TD)
            change_K += (edited.after_TK - edited.before_TK).sum(0) / len(states_TD)
        # A gain on the whole mixture moves every prototype, and says nothing about any.
        own_K = change_K - before_K * (change_K / before_K).nanmedian().nan_to_num()
        return [
            {
                **self._described(i, bank.centre_D + bank.prototypes_KD[i]),
                "weight_before": float(before_K[i]),
                "weight_after": float(before_K[i] + change_K[i]),
            }
            for i in own_K.abs().argsort(descending=True)[: self._top].tolist()
            if own_K[i].abs() > 1e-4 * before_K[i]
        ]

    @torch.no_grad()
    def correction(
        self, whole: Task, number: int, template: str | None, task: TaskStates, scoring: str
    ) -> dict[str, Any]:
        """How one item's right choice's lead over its strongest rival changed, split into parts.

        Gradients are averaged along the way from each state to its edited one, so the parts add
        up to the change. A length bonus and any penalties count in the baseline.
        """
        item = whole.items[number]
        editor = self._editor
        readout = self._lm.model.readout().direct()
        states_TD = task.states_TD
        edited = editor.weights(states_TD)
        start_TD = editor.unedited(states_TD, edited)
        moved_TD = editor.moved(states_TD, edited)
        before_C, moved_C = (
            task.table(readout.log_probabilities(z, task.targets_T), scoring)[0]
            for z in (start_TD, moved_TD)
        )
        logs_T = readout.with_editor(editor).log_probabilities(states_TD, task.targets_T)
        after_C = task.table(logs_T + editor.length_bonus, scoring)[0]
        rival = int(before_C.index_fill(0, task.labels_I, -torch.inf).argmax())
        signs_T = (task.cells_T == item.label).float() - (task.cells_T == rival).float()
        if scoring == "normalised":
            signs_T /= task.lengths_IC[0, task.cells_T]
        path = (start_TD.lerp(moved_TD, (step + 0.5) / _PATH_STEPS) for step in range(_PATH_STEPS))
        pulls_TD = -signs_T[:, None] * torch.stack(
            [readout.losses_and_gradients(z, task.targets_T)[1] for z in path]
        ).mean(0)
        parts_TK = (edited.after_TK - edited.before_TK) * (pulls_TD @ editor.bank.prototypes_KD.T)
        parts_K = parts_TK.sum(0)
        last_C = after_C - moved_C
        choices = requests(whole, template)[number]
        largest = parts_K.abs().argsort(descending=True)[: self._top].tolist()
        shown = [i for i in largest if parts_K[i]]
        return {
            "place": item.place,
            "context": item.context,
            "right": item.choices[item.label],
            "rival": item.choices[rival],
            "chosen_before": item.choices[int(before_C.argmax())],
            "chosen_after": item.choices[int(after_C.argmax())],
            "lead_before": float(before_C[item.label] - before_C[rival]),
            "lead_after": float(after_C[item.label] - after_C[rival]),
            "prototypes": [
                self._described(i, states_TD[parts_TK[:, i].abs().argmax()])
                | {"contribution": float(parts_K[i])}
                for i in shown
            ],
            "other_prototypes": float(parts_K.sum() - parts_K[shown].sum()),
            "baseline": (edited.baseline - 1) * float(pulls_TD.sum(0) @ editor.bank.centre_D)
            + float(last_C[item.label] - last_C[rival]),
            "residual": (edited.residual - 1)
            * float((pulls_TD * editor.residual(states_TD, edited)).sum()),
            "attribution": self._attribution("".join(choices[item.label]), "".join(choices[rival])),
        }

    def _attribution(self, right: str, rival: str) -> dict[str, Any] | None:
        """The text that speaks for one choice against the other, from the word where they part."""
        shared = os.path.commonprefix([right, rival])  # noqa: RUF071
        start = len(re.sub(r"\s*\S*\Z", "", shared))
        # A query needs a prompt. Choices that differ from their first word have none in common.
        prompt, against = (right[:start], rival[start:]) if start else (right.split()[0], None)
        if self._attributor is None or not right.removeprefix(prompt).strip():
            return None
        return self._attributor.attribute(
            prompt, right.removeprefix(prompt), against=against or None, top=_SOURCES
        ).to_dict()

    def _described(self, prototype: int, state_D: Tensor) -> dict[str, Any]:
        """With its contexts that are nearest to this state."""
        lm = self._lm
        [signature] = signature_tokens(
            self._editor.bank, lm.model.readout(), [prototype], lm.corpus_tokenizer, 8
        )
        contexts = contexts_near(self._index, prototype, state_D, _CONTEXTS) if self._index else []
        return {"id": prototype, "signature": signature, "contexts": list(map(asdict, contexts))}


def trace_edit(
    run: str | os.PathLike[str],
    edit: GivenEdit,
    *,
    task: Task | None = None,
    item: int | None = None,
    template: str | None = None,
    top: int = 5,
    text_tokens: int = TEXT_TOKENS,
) -> dict[str, Any]:
    """The prototypes that an edit moves most in ordinary text, with their neighbourhoods.

    With a `task` and the number of an `item` in it, counted from 1: the prototypes and passages
    behind the change in that item's answer.
    """
    limits.check_count("top", top, limits.RESULTS)
    check_settings(text_tokens)
    if (task is None) != (item is None):
        raise PrismError(f"{arg('task')} and {arg('item')} go together. Give both, or neither.")
    home = Run(run)
    [loaded] = as_edits([edit])
    home.finished_manifest()
    lm = load(run)
    lm.with_edits(loaded)
    tracer = Tracer(home, lm, loaded, top)
    if task is None or item is None:
        moved = tracer.moved(ordinary_text(home, lm, text_tokens).states_TD)
        return {"moved": moved, "corrections": [], "notes": tracer.notes}
    limits.check_count("item", item, len(task.items))
    template = template or loaded.made.get("template")
    scoring = loaded.made.get("scoring", "plain")
    states = TaskStates.read(lm, task, template, Runtime(lm.model.device), item - 1)
    correction = tracer.correction(task, item - 1, template, states, scoring)
    return {"moved": [], "corrections": [correction], "notes": tracer.notes}
