"""Train a model, alone or under deepspeed or torchrun. The same command resumes it."""

import sys
from argparse import Namespace
from pathlib import Path

from prism.console.command import Report, run_command
from prism.console.flags import Parser
from training.readers.options import DataOptions
from training.settings import add_flags, given_flags


def work(arguments: Namespace) -> Report:
    from prism.console.runs import plan_view, training_view
    from prism.errors import PrismError
    from training.config_file import parse_assignment
    from training.readers.origins import check_paths, named_paths
    from training.recipes import Request

    flags = {"tokens": arguments.tokens, "seed": arguments.seed, "hardware.zero": arguments.zero}
    flags |= {f"data.{key}": value for key, value in given_flags(arguments, DataOptions).items()}
    flags |= {
        "model.dense": arguments.dense,
        "epochs": arguments.epochs,
        "lora.rank": arguments.lora,
    }
    changes = dict(map(parse_assignment, arguments.set))
    changes |= {key: value for key, value in flags.items() if value is not None}
    request = Request.of(arguments.config, changes, arguments.parent)
    data = named_paths(arguments.data or [])
    check_paths(data, request.config.data)
    if arguments.dry_run:
        from training.planning import plan_on

        planned = plan_on(request, data, arguments.gpus, arguments.tflops)
        return Report(planned, plan_view(planned))
    if not data or arguments.out is None:
        raise PrismError("training needs --data and --out. See: prism train --help")
    from training import train

    result = train(arguments.config, data, arguments.out, changes=changes, parent=arguments.parent)
    return Report(result, training_view(result, arguments.out))


def main(argv: list[str] | None = None) -> int:
    parser = Parser("train", __doc__)
    add = parser.add_argument
    add("config", metavar="PRESET_OR_YAML", help="such as tiny; or a finished run, to continue it")
    parser.add_data(required=False)
    add("--out", metavar="RUN", type=Path, help="a new folder, or the run to resume")
    add("--tokens", metavar="N", help="how many tokens to train on, such as 5M")
    add("--epochs", metavar="N", help="or: how many passes over the data to make")
    add("--lora", metavar="RANK", help="train a LoRA adapter of this rank, and freeze the rest")
    add("--seed", metavar="N", help="for the first weights and the data order")
    add("--dense", action="store_true", default=None, help="the matched model with no prototypes")
    add("--zero", metavar="STAGE", help="the ZeRO stage under a launcher, 0 to 3")
    add("--set", metavar="KEY=VALUE", action="append", default=[], help="change any config key")
    add("--parent", metavar="RUN", type=Path, help="start from this finished run's model")
    add("--dry-run", action="store_true", help="print parameters, memory, disk and hours, and stop")
    add("--gpus", metavar="N", type=int, help="how many GPUs --dry-run plans for (default: 8)")
    add(
        "--tflops", metavar="N", type=float, help="what each sustains, for its hours (default: 400)"
    )
    add_flags(parser, DataOptions, "reading and tokenizing raw text")
    return run_command(parser, work, argv)


if __name__ == "__main__":
    sys.exit(main())
