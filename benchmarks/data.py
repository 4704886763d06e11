"""Fetch the benchmarks' data into a folder, or say where it comes from, and check what is there.

Each file is gzipped JSON Lines, and keeps its own licence. A * marks a licence that its makers are
known to use, but that we have not seen in the copy named here.
"""

import argparse
import hashlib
import io
import json
import sys
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import httpx
from xopen import xopen

from prism.storage.files import replacing

Record = dict[str, Any]

WIKI = "corpora/wikipedia_schools.jsonl.gz"
TALES = "corpora/tales.jsonl.gz"
STORIES = "corpora/tinystories.jsonl.gz"
BLIMP = "tasks/blimp/validation.jsonl.gz"
_GITHUB = "https://raw.githubusercontent.com"


@dataclass(frozen=True, kw_only=True)
class Origin:
    """`address` is a GitHub repository, a commit and a path.

    `convert` makes the records from that file. Without it, `recipe` says how they were made.
    `digest` is of the records that the published figures were measured on.
    """

    about: str
    licence: str
    address: str
    digest: str
    convert: Callable[[bytes], list[Record]] | None = None
    recipe: str = ""


def read(path: Path) -> list[Record]:
    if not path.exists():
        raise SystemExit(f"{path} is missing. Run: python -m benchmarks.data FOLDER")
    with xopen(path, encoding="utf-8") as lines:
        return list(map(json.loads, lines))


def digest(records: list[Record]) -> str:
    return hashlib.sha256(json.dumps(records, sort_keys=True).encode()).hexdigest()[:16]


def _tofu(part: str, content: bytes) -> list[Record]:
    """One of the file's nine parts. An author has twenty rows in a row."""
    rows = [row for row in map(json.loads, content.splitlines()) if row.pop("task_id") == part]
    return [
        {"id": f"{part}-{n}", "author": f"{part}-{n // 20}"} | row for n, row in enumerate(rows)
    ]


def _science_questions(content: bytes) -> list[Record]:
    items = []
    for row in map(json.loads, content.splitlines()):
        choices = row["question"]["choices"]
        items.append(
            {
                "id": row["id"],
                "context": row["question"]["stem"],
                "choices": [choice["text"] for choice in choices],
                "label": [choice["label"] for choice in choices].index(row["answerKey"]),
            }
        )
    return items


def _openbookqa(content: bytes) -> list[Record]:
    archive = zipfile.ZipFile(io.BytesIO(content))
    [name] = (name for name in archive.namelist() if name.endswith("Data/Main/train.jsonl"))
    return _science_questions(archive.read(name))


def _tofu_origin(part: str, digest: str) -> Origin:
    return Origin(
        about="TOFU (Maini and others, 2024), with paraphrases by Yuan and others; model-written",
        licence="MIT *",
        address="sail-sg/closer-look-LLM-unlearning/b622294965f8b40feb5383c9e93dbdb26a76b6b3/"
        "data/tofu/forget10_perturbed.json",
        digest=digest,
        convert=partial(_tofu, part),
    )


def _arc_origin(split: str, commit: str, digest: str) -> Origin:
    return Origin(
        about="ARC-Easy (Clark and others, 2018)",
        licence="CC BY-SA 4.0 *",
        address=f"raybears/cot-transparency/{commit}/data/arc_easy/ARC-Easy-{split}.jsonl",
        digest=digest,
        convert=_science_questions,
    )


_ARC_COMMIT = "f6874394ba80a439237e4d7581dddc30d40c1830"
ORIGINS = {
    "instructions/tofu_choose.jsonl.gz": _tofu_origin("5", "d73281aabd930ce5"),
    "instructions/tofu_report.jsonl.gz": _tofu_origin("6", "563668ce4c49a167"),
    "tasks/arc_easy/train.jsonl.gz": _arc_origin("Train", _ARC_COMMIT, "bafe872bed111558"),
    "tasks/arc_easy/validation.jsonl.gz": _arc_origin("Dev", _ARC_COMMIT, "2cc1933f8090ca8c"),
    "tasks/arc_easy/test.jsonl.gz": _arc_origin(
        "Test", "d6fd8c9f1f0a3bf0eed6cf64a2af62877ab9d307", "1a29c03a7062eaec"
    ),
    "tasks/openbookqa/train.jsonl.gz": Origin(
        about="OpenBookQA (Mihaylov and others, 2018)",
        licence="Apache 2.0 *",
        address="Lazaraaus/CS497_FinalProj_QA/d485d6cd13c5f942e6b8607de03eeac1078eb43b/"
        "data/OpenBookQA-V1-Sep2018.zip",
        digest="ad7740ef292d1c6a",
        convert=_openbookqa,
    ),
    "tasks/piqa/validation.jsonl.gz": Origin(
        about="PIQA (Bisk and others, 2020)",
        licence="Academic Free License 3.0",
        address="ybisk/ybisk.github.io/21edab439af693b961be2f069e8690a88d3b4e37/piqa/data",
        digest="569b772a3a0356bf",
        recipe="Join valid.jsonl with valid-labels.lst, as id, context, choices and label.",
    ),
    BLIMP: Origin(
        about="BLiMP (Warstadt and others, 2020)",
        licence="CC BY 4.0",
        address="alexwarstadt/blimp/3e56b06fcabca9b30822fc66435fca6b1aa40bb1/data",
        digest="2cc70e555252c750",
        recipe="Write id, an empty context, the pair in random order as choices, and the "
        "grammatical one's index as label, for anaphor_gender_agreement, "
        "anaphor_number_agreement, determiner_noun_agreement_1, "
        "regular_plural_subject_verb_agreement_1, irregular_past_participle_verbs, "
        "existential_there_quantifiers_1, npi_present_1 and wh_questions_object_gap.",
    ),
    "prompts/sentiment.jsonl.gz": Origin(
        about="DExperts' prompts (Liu and others, 2021); model-labelled",
        licence="MIT; the web text keeps its own",
        address="Glaciohound/LM-Steer/265982f6d8027d3a2ec4b65b775cf3e704e187f5/"
        "data/prompts/sentiment_prompts-10k",
        digest="ef6b4657a638b66f",
        recipe="Write the first 1,000 negative and neutral prompts, as id, kind and prompt.",
    ),
    WIKI: Origin(
        about="The 2007 Wikipedia Selection for Schools, as packaged for Wikispeedia (West and "
        "others, 2009)",
        licence="GNU Free Documentation License",
        address="angelpras/epfl_ADA_project/c955510edade22d9101315a6003a238947d60769/data",
        digest="3c91137c4b0ad9cf",
        recipe="Write id, title, subject and text for each of plaintext_articles/*.txt. The "
        "subject is the article's first in wikispeedia_paths-and-graph/categories.tsv. Remove "
        "headers, footers and repeated captions, and unwrap the paragraphs: 4,597 records.",
    ),
    STORIES: Origin(
        about="TinyStories (Eldan and Li, 2023); model-written",
        licence="CDLA-Sharing-1.0 *",
        address="gusjengis/toy-RNN/e4c7ff8bba4ff7989e69a3a816ebe4b14813b41e/"
        "data/tinystories_sample.txt",
        digest="2af9aa281f422813",
        recipe="Split it at the end-of-text marker, leave out the last story, which is cut off, "
        "and write id and text: 2,316 records.",
    ),
    TALES: Origin(
        about="Tales by the Grimms, Andersen and Aesop, from Project Gutenberg",
        licence="Public domain in the United States",
        address="GITenberg/Grimms-Fairy-Tales_2591/9991a30953853be9b40751408c3ad0d3af314fb7/"
        "2591.txt",
        digest="3bd1a6b49af105b3",
        recipe="Write id, title, source and text for each tale of this book, and of Gutenberg's "
        "books 1597 and 11339, with the paragraphs unwrapped: 364 records.",
    ),
}


def fetch(folder: Path, client: httpx.Client, origins: dict[str, Origin] = ORIGINS) -> bool:
    """Whether the folder now holds exactly the published data. No file is ever replaced."""
    is_exact = True
    for name, origin in origins.items():
        path = folder / name
        state = _provide(path, origin, client)
        if path.exists() and digest(read(path)) == origin.digest:
            state = "is the published data"
        else:
            is_exact = False
        print(f"{path} {state}\n  {origin.about}. {origin.licence}.\n  GitHub: {origin.address}")
    return is_exact


def _provide(path: Path, origin: Origin, client: httpx.Client) -> str:
    """It gives what to say if the file then turns out not to be the published one."""
    if not path.exists():
        if origin.convert is None:
            return f"is yours to make. {origin.recipe}"
        try:
            response = client.get(f"{_GITHUB}/{origin.address}").raise_for_status()
        except httpx.HTTPError as error:
            return f"could not be fetched: {error}"
        records = origin.convert(response.content)
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as new, xopen(new, "wt", encoding="utf-8", format="gz") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)
    return "differs from the published data, so figures will differ too"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="what the benchmarks take as --data")
    folder = parser.parse_args().folder
    with httpx.Client(follow_redirects=True, timeout=60) as client:
        return 0 if fetch(folder, client) else 1


if __name__ == "__main__":
    sys.exit(main())
