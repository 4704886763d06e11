"""Write a model folder to share: with its edits and a model card, and without its text."""

import sys
from argparse import Namespace
from pathlib import Path

from prism.console.command import Report, run_command
from prism.console.flags import Parser


def work(arguments: Namespace) -> Report:
    from rich.text import Text

    from prism import export
    from prism.terminal import printable, size_text

    result = export(
        arguments.run,
        arguments.out,
        arguments.edits,
        backbone=arguments.backbone,
        drop_edits=arguments.drop_edits,
        adapter=arguments.adapter,
    )
    holds = (
        "the plain backbone, with no edit" if arguments.backbone else f"{result['edits']} edit(s)"
    )
    holds = "the adapter, for peft" if arguments.adapter else holds
    return Report(
        result, Text(printable(f"Wrote {arguments.out} ({size_text(result['bytes'])}): {holds}."))
    )


def main(argv: list[str] | None = None) -> int:
    parser = Parser("export", __doc__)
    parser.add_run()
    add = parser.add_argument
    add("--out", metavar="FOLDER", type=Path, required=True, help="a new folder")
    parser.add_edits("build this edit in; may be repeated")
    add("--backbone", action="store_true", help="the plain transformers model, for other tools")
    add("--adapter", action="store_true", help="the LoRA adapter that the run trained, for peft")
    add("--drop-edits", action="store_true", help="allow --backbone to leave edits out")
    return run_command(parser, work, argv)


if __name__ == "__main__":
    sys.exit(main())
