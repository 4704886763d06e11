"""Write an edit that scales, boosts or clamps prototypes, or combine edits into one file."""

import sys
from argparse import Namespace
from functools import reduce
from operator import add

from prism.console.command import Report, run_command
from prism.console.flags import Parser, prototype_ids
from prism.errors import PrismError


def work(arguments: Namespace) -> Report:
    limits = {"least": arguments.least, "most": arguments.most}
    is_clamp = any(limit is not None for limit in limits.values())
    actions = sum([arguments.scale is not None, arguments.boost is not None, is_clamp])
    if actions != bool(arguments.prototypes) or not (actions or arguments.edits):
        raise PrismError(
            "give --prototypes with one of --scale, --boost or --least/--most, or --edit files to "
            "combine. See: prism edit --help"
        )
    from rich.text import Text

    from prism import Edit, load

    lm = load(arguments.run)
    edits = list(lm.with_edits(*arguments.edits).edits[len(lm.edits) :])
    if arguments.scale is not None:
        edits.append(Edit.scale(lm, arguments.prototypes, arguments.scale))
    elif arguments.boost is not None:
        edits.append(Edit.boost(lm, arguments.prototypes, arguments.boost))
    elif is_clamp:
        edits.append(Edit.clamp(lm, arguments.prototypes, **limits))
    edit = reduce(add, edits)
    edit.save(arguments.out)
    summary = f"{len(edit.operations)} operation(s) on {len(edit.prototypes):,} prototype(s)"
    return Report(edit.to_dict(), Text(f"Wrote {arguments.out}: {summary}."))


def main(argv: list[str] | None = None) -> int:
    parser = Parser("edit", __doc__)
    parser.add_run()
    parser.add_new_edit()
    parser.add_edits("start from this edit; may be repeated")
    flag = parser.add_argument
    flag("--prototypes", metavar="IDS", type=prototype_ids, help="such as 12,340")
    flag("--scale", metavar="FACTOR", type=float, help="multiply their weights; 0 takes them out")
    flag("--boost", metavar="AMOUNT", type=float, help="add weight at every token, such as 0.2")
    flag("--least", metavar="WEIGHT", type=float, help="clamp each one's weight from below")
    flag("--most", metavar="WEIGHT", type=float, help="clamp each one's weight from above")
    return run_command(parser, work, argv)


if __name__ == "__main__":
    sys.exit(main())
