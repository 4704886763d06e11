import sys
from pathlib import Path
from typing import Annotated

from prism_scripts.command import Report, run_command
from prism_scripts.flags import Changes, Data, Number, Parameter, Preparing, Whole, given


def train(
    config: Annotated[str, Parameter(name="PRESET_OR_YAML")],
    /,
    *,
    data: Data | None = None,
    out: Path | None = None,
    tokens: Number | None = None,
    epochs: Number | None = None,
    lora: Number | None = None,
    memory: bool = False,
    seed: Number | None = None,
    dense: bool = False,
    zero: Number | None = None,
    vocabulary: Number | None = None,
    changes: Changes | None = None,
    parent: Path | None = None,
    dry_run: bool = False,
    gpus: Whole | None = None,
    tflops: float | None = None,
    reading: Preparing = Preparing(),
) -> Report:
    """Train a model, alone or under deepspeed or torchrun. The same command resumes it.

    Args:
        config: such as tiny; or a finished run, to continue it; with --memory, any model
        out: a new folder, or the run to resume
        tokens: how many tokens to train on, such as 5M
        epochs: or: how many passes over the data to make
        lora: train a LoRA adapter of this rank, and freeze the rest
        memory: freeze the model, and write the data to a memory with exact sources
        seed: for the first weights and the data order
        dense: train the matched model with no prototypes
        zero: the ZeRO stage under a launcher, 0 to 3
        vocabulary: the size of the BPE to train (default: 4096)
        parent: start from this finished run's model
        dry_run: print parameters, memory, disk and hours, and stop
        gpus: how many GPUs --dry-run plans for (default: 8)
        tflops: what each sustains, for its hours (default: 400)
    """
    import training
    from prism import PrismError
    from prism_scripts.views.runs import plan_view, training_view
    from training.config.files import parse_assignment
    from training.config.recipes import Request
    from training.data.readers.origins import check_paths, named_paths
    from training.loop.planning import plan_on

    keys = {"tokens": tokens, "epochs": epochs, "seed": seed, "data.vocabulary": vocabulary}
    keys |= {"lora.rank": lora, "hardware.zero": zero}
    keys |= {f"data.{key}": value for key, value in reading.options().items()}
    settings = dict(map(parse_assignment, changes or ())) | given(**keys, **{"model.dense": dense})
    paths = named_paths(data or [])
    if memory and dry_run:
        raise PrismError("--dry-run plans for weights, and a memory trains none. Leave it out.")
    if not memory:
        request = Request.of(config, settings, parent)
        check_paths(paths, request.config.data)
        if dry_run:
            planned = plan_on(request, paths, gpus, tflops)
            return Report(planned, plan_view(planned))
    if not paths or out is None:
        raise PrismError("training needs --data and --out. See: prism train --help")
    result = training.train(config, paths, out, changes=settings, parent=parent, memory=memory)
    return Report(result, training_view(result, out))


if __name__ == "__main__":
    sys.exit(run_command(train))
