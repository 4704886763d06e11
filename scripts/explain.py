"""Split the logit of each token of a completion into prototypes, baseline and residual."""

import sys
from argparse import Namespace

from prism.cli import Parser, Report, run_command


def work(arguments: Namespace) -> Report:
    from prism import load
    from prism.display import explanation_view

    lm = load(arguments.run).with_edits(*arguments.edit)
    explanation = lm.explain(arguments.prompt, arguments.completion)
    return Report(explanation.to_dict(), explanation_view(explanation))


def main(argv: list[str] | None = None) -> int:
    parser = Parser("explain", __doc__)
    parser.add_run()
    parser.add_edits()
    parser.add_query()
    return run_command(parser, work, argv)


if __name__ == "__main__":
    sys.exit(main())
