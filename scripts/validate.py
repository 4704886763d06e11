import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from prism_scripts.command import Report, run_command
from prism_scripts.flags import Data, Method, Parameter, Prompt, Reading, Run, Whole, given, one_of

_ASKED = one_of()


@Parameter(name="*", group="For agreement with retraining")
@dataclass(frozen=True, kw_only=True)
class Trial:
    """
    Args:
        rows: training rows (default: 512)
        queries: other rows, whose likelihood is predicted (default: 128)
        halves: random halves of the rows to retrain on (default: 48)
        row_tokens: tokens in a row (default: 64)
        from_scratch: train new models, instead of fine-tuning
        passes: over the rows (default: 2, or 4 from scratch)
        learning_rate: for retraining (default: from the run's own)
    """

    data: Data | None = None
    rows: Whole | None = None
    queries: Whole | None = None
    halves: Whole | None = None
    row_tokens: Whole | None = None
    from_scratch: bool = False
    passes: Whole | None = None
    learning_rate: float | None = None


@Parameter(name="*", group="For a proof")
@dataclass(frozen=True, kw_only=True)
class Proof:
    """
    Args:
        prompt: the text before
        messages: or: a conversation, as JSON
        chat: --prompt is a user's turn, in the model's chat template
        completion: the text after, with its leading space (default: the model's likeliest)
        top: how many sources to leave out (default: 5)
        draws: how many random sets to leave out (default: 2)
        parent: the run's parent, if it has moved
    """

    prompt: Annotated[str | None, _ASKED] = None
    messages: Annotated[Path | None, _ASKED] = None
    chat: bool = False
    completion: str | None = None
    top: Whole | None = None
    draws: Whole | None = None
    parent: Path | None = None


def validate(
    run: Run,
    /,
    *,
    method: list[Method] | None = None,
    seed: Whole = 0,
    dry_run: bool = False,
    trial: Trial = Trial(),
    proof: Proof = Proof(),
    reading: Reading = Reading(),
) -> Report:
    """Measure how well attribution predicts retraining, on your own model and text.

    With --prompt or --messages it proves one result instead: it trains the run again without the
    top sources, and without as many random documents.

    Args:
        method: may be repeated (default: profile)
        seed: for drawing rows, halves and random sets
        dry_run: print the cost, and stop
    """
    from prism.errors import PrismError, arg

    is_proof = proof.prompt is not None or proof.messages is not None
    for name in given(**asdict(trial if is_proof else proof)):
        side = "is not for" if is_proof else "is only for"
        raise PrismError(f"{arg(name)} {side} a proof, which --prompt or --messages asks for.")
    methods = list(dict.fromkeys(method or ()))
    settings = {"seed": seed, "dry_run": dry_run, "all_ranks": True}
    if not is_proof:
        return _trial(run, trial, reading, settings | {"methods": methods or ["profile"]})
    if len(methods) > 1:
        raise PrismError("a proof is of one method's sources. Give --method once.")
    return _proof(run, proof, settings | {"method": next(iter(methods), None)})


def _proof(run: Path, proof: Proof, settings: dict[str, Any]) -> Report:
    from attribution import prove
    from prism_scripts.views.sources import proof_view
    from training import replayer

    asked = Prompt(prompt=proof.prompt, messages=proof.messages).read()
    replay = replayer(run, parent=proof.parent)
    sizes = given(chat=proof.chat, top=proof.top, draws=proof.draws)
    result = prove(run, replay, asked, proof.completion, **sizes, **settings)
    return Report(result, proof_view(result))


def _trial(run: Path, trial: Trial, reading: Reading, settings: dict[str, Any]) -> Report:
    import attribution
    from prism_scripts.views.sources import validation_view
    from training import retrainer
    from training.data.preparing.prepare import flagged_corpus

    retrain = retrainer(
        run,
        from_scratch=trial.from_scratch,
        passes=trial.passes,
        learning_rate=trial.learning_rate,
    )
    sizes = given(
        rows=trial.rows, queries=trial.queries, halves=trial.halves, row_tokens=trial.row_tokens
    )
    with flagged_corpus(run, trial.data, reading.options()) as corpus:
        result = attribution.validate(run, retrain, data=corpus, **sizes, **settings)
    return Report(result, validation_view(result))


if __name__ == "__main__":
    sys.exit(run_command(validate))
