"""Split the logit of each token of a completion into prototypes, baseline and residual."""

import sys
from argparse import Namespace

import training
from prism.console.command import Report, run_command
from prism.console.flags import Parser, named


def work(arguments: Namespace) -> Report:
    from prism import load
    from prism.console.render import explanation_view

    prompt = training.read_messages(arguments.messages) if arguments.messages else arguments.prompt
    lm = load(arguments.run).with_edits(*arguments.edits)
    settings = named(
        arguments, "chat", "max_new_tokens", "temperature", "top_p", "seed", "from_prompt"
    )
    explanation = lm.explain(prompt, arguments.completion, **settings)
    return Report(explanation.to_dict(), explanation_view(explanation.to_dict()))


def main(argv: list[str] | None = None) -> int:
    parser = Parser("explain", __doc__)
    parser.add_run()
    parser.add_edits()
    parser.add_query()
    parser.add_argument(
        "--from-prompt",
        action="store_true",
        help="also find the prompt's tokens that each token and prototype rests on",
    )
    add = parser.add_argument_group("for a completion that is left to the model").add_argument
    add(
        "--max-new-tokens",
        metavar="N",
        type=int,
        help="at most this many (default: 8, or 64 in a chat)",
    )
    add("--temperature", metavar="T", type=float, default=0.0, help="(default: 0, the likeliest)")
    add("--top-p", metavar="P", type=float, default=1.0, help="sample from the likeliest share")
    add("--seed", metavar="N", type=int, help="makes it repeatable")
    return run_command(parser, work, argv)


if __name__ == "__main__":
    sys.exit(main())
