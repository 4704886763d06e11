"""The flags that several commands share."""

import argparse
import shlex
from pathlib import Path
from typing import Any, NoReturn

from prism import limits
from prism.errors import PrismError
from prism.storage import check_new

METHODS = ("profile", "influence", "curvature", "similarity")


class _Conditions(argparse.Action):
    def __call__(
        self, parser: Any, arguments: argparse.Namespace, text: Any, flag: Any = None
    ) -> None:
        field, equals, value = text.partition("=")
        if not (field.strip() and equals):
            raise PrismError(f'{flag} is "{text}". Give {self.metavar}.')
        conditions = getattr(arguments, self.dest) or {}
        conditions.setdefault(field.strip(), []).append(value)
        setattr(arguments, self.dest, conditions)


def share(text: str) -> float:
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


def prototype_ids(text: str) -> list[int]:
    ids = text.replace(",", " ").split()
    if not ids or not all(one.isascii() and one.isdigit() for one in ids):
        raise PrismError(f'"{text}" is not a list of prototypes. Give their ids, such as 12,340.')
    return list(map(int, ids))


def named(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    """The flags that are the library's parameters of the same names."""
    return {name: getattr(arguments, name) for name in names}


def search_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    names = ("by", "top", "method", "where", "exclude", "max_new_tokens", "entries", "exhaustive")
    return named(arguments, *names, "chat")


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None) -> None:
        # Abbreviations would turn every later flag into a break of someone's script.
        super().__init__(prog=f"prism {command}", description=description, allow_abbrev=False)
        self.add_argument("--json", action="store_true", help="print one JSON object")
        self.add_argument("--local_rank", "--local-rank", type=int, help=argparse.SUPPRESS)

    def error(self, message: str) -> NoReturn:
        raise PrismError(f"{message}. See: {self.prog} --help")

    def spell(self, name: str, value: object) -> str:
        """The flag for one of the library's parameters, which is the flag's `dest`."""
        flags = (a.option_strings[0] for a in self._actions if a.dest == name and a.option_strings)
        flag = next(flags, "--" + name.replace("_", "-"))
        return flag if value is None or value is True else f"{flag} {shlex.quote(str(value))}"

    def add_run(self) -> None:
        def folder(text: str) -> Path:
            if not Path(text).is_dir():
                cause = "is not a folder" if Path(text).exists() else "does not exist"
                raise PrismError(f"{text} {cause}. Give a folder that prism train wrote.")
            return Path(text)

        self.add_argument("run", metavar="RUN", type=folder, help="a folder made by prism train")

    def add_data(self, required: bool) -> None:
        self.add_argument(
            "--data",
            nargs="+",
            action="extend",
            required=required,
            help="files, folders, globs, a prepared corpus or hf:NAME[:CONFIG[:SPLIT]]",
        )

    def add_top(self, default: int, what: str) -> None:
        def count(text: str) -> int:
            limits.check_count("top", int(text), limits.RESULTS)
            return int(text)

        text = f"how many {what} (default: {default})"
        self.add_argument("--top", metavar="N", type=count, default=default, help=text)

    def add_edits(self, text: str = "apply this edit; may be repeated") -> None:
        def file(name: str) -> Path:
            if not Path(name).is_file():
                raise PrismError(f"{name} is not a file. Check the path given to --edit.")
            return Path(name)

        self.add_argument(
            "--edit",
            dest="edits",
            metavar="FILE",
            type=file,
            action="append",
            default=[],
            help=text,
        )

    def add_new_edit(self, required: bool = True) -> None:
        def file(name: str) -> Path:
            check_new(name)
            return Path(name)

        self.add_argument(
            "--out", metavar="EDIT", type=file, required=required, help="a new JSON file"
        )

    def add_text_tokens(self) -> None:
        text = "of ordinary text, to measure on (default: 12000)"
        self.add_argument("--text-tokens", metavar="N", type=int, default=12_000, help=text)

    def add_most_damage(self, default: float) -> None:
        text = f"the most that the loss on ordinary text may rise (default: {100 * default:g}%%)"
        self.add_argument("--most-damage", metavar="SHARE", type=share, default=default, help=text)

    def add_conditions(self, flag: str, text: str, form: str = "FIELD=VALUE") -> None:
        """Repeated FIELD=VALUE, gathered into a mapping from each field to its values."""
        self.add_argument(flag, metavar=form, action=_Conditions, help=text)

    def add_search(self, by: str) -> None:
        """The flags that `search_settings` hands to an `Attributor`."""
        add = self.add_argument
        add(
            "--by",
            default=by,
            help=f"passage, document, origin, subfolder, folder, file or a field (default: {by})",
        )
        self.add_method()
        self.add_conditions("--where", "only documents with this value; may be repeated")
        self.add_conditions("--exclude", "leave out documents with this value; may be repeated")
        add("--entries", metavar="N", type=int, help="how much of the index to read for a question")
        add("--exhaustive", action="store_true", help="read all that could score; slower")

    def add_method(self) -> None:
        add = self.add_argument
        add(
            "--method", choices=METHODS, default="profile", help="see the manual (default: profile)"
        )
        add(
            "--max-new-tokens",
            metavar="N",
            type=int,
            help="of a completion that is left to the model (default: 8, or 64 in a chat)",
        )

    def add_questions(self) -> None:
        either = self.add_mutually_exclusive_group(required=True).add_argument
        either("--questions", metavar="FILE", help='each with a "prompt" and a "completion"')
        either("--messages", metavar="FILE", type=Path, help="or: conversations")
        self.add_chat("each prompt is a user's turn, in the model's chat template")

    def add_prompt(self, required: bool = True) -> None:
        def text(prompt: str) -> str:
            limits.check_text("prompt", prompt)
            return prompt

        # Checked while parsing, so that the answer comes before seconds of imports.
        either = self.add_mutually_exclusive_group(required=required).add_argument
        either("--prompt", metavar="TEXT", type=text, help="the text before")
        either("--messages", metavar="FILE", type=Path, help="or: a conversation, as JSON")
        self.add_chat("--prompt is a user's turn, in the model's chat template")

    def add_chat(self, text: str) -> None:
        self.add_argument("--chat", action="store_true", help=text)

    def add_query(self, required: bool = True) -> None:
        self.add_prompt(required)
        self.add_argument(
            "--completion",
            metavar="TEXT",
            help="the text after, with its leading space (default: the model's likeliest)",
        )
