import sys
from pathlib import Path
from typing import Literal

from prism_scripts.command import Report, run_command
from prism_scripts.flags import Changes, Data, Number, Preparing, given


def convert(
    model: str,
    /,
    *,
    data: Data,
    out: Path,
    trained_on: bool = False,
    epochs: float | None = None,
    chat_template: Path | None = None,
    base: str | None = None,
    budget: Literal["quick", "thorough"] = "quick",
    tokens: Number | None = None,
    prototypes: Number | None = None,
    seed: Number | None = None,
    changes: Changes | None = None,
    reading: Preparing = Preparing(),
) -> Report:
    """Give a pretrained causal model a bank of prototypes. Its predictions do not change.

    Args:
        model: a model or adapter, by its name on the hub or its folder; or a dense run
        out: a new folder, for the run
        trained_on: your word that it was trained on --data
        epochs: how often it was (default: its Trainer's count, or 1)
        chat_template: a Jinja file, in place of the tokenizer's template
        base: the model before fine-tuning (default: the one that an adapter names)
        budget: thorough takes longer, and carries more content words
        tokens: how many to fit the bank on (default: 300k; thorough: 600k)
        prototypes: how many (default: 4096; thorough: 16384; fewer for a short text)
        seed: for the choice of text and of the first prototypes
    """
    import training
    from prism_scripts.views.runs import conversion_view
    from training.config.files import parse_assignment
    from training.data.readers.origins import named_paths

    keys = {"polish.tokens": tokens, "head.prototypes": prototypes, "seed": seed}
    keys |= {f"data.{key}": value for key, value in reading.options().items()}
    result = training.convert(
        model,
        named_paths(data),
        out,
        changes=dict(map(parse_assignment, changes or ())) | given(**keys),
        trained_on=trained_on,
        epochs=epochs,
        chat_template=chat_template,
        base=base,
        budget=budget,
        all_ranks=True,
    )
    return Report(result, conversion_view(result, out))


if __name__ == "__main__":
    sys.exit(run_command(convert))
