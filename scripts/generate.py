"""Continue a prompt."""

import sys
from argparse import Namespace

import training
from prism.console.command import Report, run_command
from prism.console.flags import Parser


def work(arguments: Namespace) -> Report:
    from prism import load
    from prism.console.render import samples_view

    prompt = training.read_messages(arguments.messages) if arguments.messages else arguments.prompt
    samples = (
        load(arguments.run)
        .with_edits(*arguments.edits)
        .sample(
            prompt,
            arguments.samples,
            chat=arguments.chat,
            max_new_tokens=arguments.max_new_tokens,
            temperature=arguments.temperature,
            top_p=arguments.top_p,
            stop=arguments.stop,
            seed=arguments.seed,
        )
    )
    before = "" if arguments.chat or arguments.messages else arguments.prompt
    return Report({"prompt": prompt, "samples": samples}, samples_view(before, samples))


def main(argv: list[str] | None = None) -> int:
    parser = Parser("generate", __doc__)
    parser.add_run()
    parser.add_edits()
    parser.add_prompt()
    add = parser.add_argument
    add(
        "--max-new-tokens",
        metavar="N",
        type=int,
        help="at most this many (default: 40, or 256 in a chat)",
    )
    add("--samples", metavar="N", type=int, default=1, help="how many continuations")
    add("--seed", metavar="N", type=int, help="makes the samples repeatable")
    add("--temperature", metavar="T", type=float, default=0.8, help="0 is greedy (default: 0.8)")
    add("--top-p", metavar="P", type=float, default=1.0, help="sample from the likeliest share")
    add(
        "--stop",
        metavar="TEXT",
        action="append",
        default=[],
        help="end before this; may be repeated",
    )
    return run_command(parser, work, argv)


if __name__ == "__main__":
    sys.exit(main())
