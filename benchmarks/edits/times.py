"""What edits cost in time."""

import time
from functools import partial
from pathlib import Path
from typing import Any

from attribution import suppress
from attribution.editing.calibrate import controller_for
from attribution.editing.sample_text import SampleText
from attribution.editing.task_states import Responses
from benchmarks.edits.tasks import CachedTasks
from benchmarks.turns import speed_against, take_turns
from prism import Edit
from prism.generate import draws
from prism.lm import LanguageModel

_PROMPT, _NEW_TOKENS, _ROUNDS = "The first churches of the city were built", 32, 15


def times(run: Path, lm: LanguageModel, tasks: CachedTasks, text: SampleText) -> dict[str, Any]:
    """The controller is HellaSwag's, which has the most tokens."""
    states, pulls = tasks.states("hellaswag", "fit"), tasks.pulls("hellaswag", "fit")
    started = time.perf_counter()
    controller = controller_for(
        Responses.of(states, pulls, lm.model.frozen_bank()),
        text,
        lm.model.frozen_bank(),
        lm.output_VD,
    )
    fitted = time.perf_counter()
    found = suppress(run, where={"subject": "Religion"})
    suppressed = time.perf_counter()
    models = {
        "unedited": lm,
        "suppression": lm.with_edits(found.edit),
        "controller": lm.with_edits(Edit(found.edit.model, (controller.operation,))),
    }

    def write(one: LanguageModel) -> None:
        list(draws(one.model, [one.encode(_PROMPT, None).context], _NEW_TOKENS, 0.8, 0))

    seconds = take_turns({name: partial(write, one) for name, one in models.items()}, _ROUNDS)
    return {
        "fitting_a_controller": fitted - started,
        "finding_a_suppression": found.report["find_seconds"],
        "suppressing_with_the_report": suppressed - fitted,
        "suppression_report": found.report,
        "generation_speed": {name: speed_against(seconds, name, "unedited") for name in models},
    }
