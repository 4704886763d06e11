"""Three things to learn: facts, a kind of text and a skill. The two splits share no record."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.data import STORIES, TALES, WIKI, Record, read

# Of a story or an article, only the opening is used.
_WORDS = 70
UNRELATED = 16


@dataclass(frozen=True)
class Task:
    """`epochs` are the baseline's. The memory keeps its own default."""

    train: list[Record]
    test: list[Record]
    unrelated: list[Record]
    epochs: int


def chat(question: str, answer: str, **fields: str) -> Record:
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"messages": turns, **fields}


def authors(data: Path, split: str, reworded: bool = False) -> list[Record]:
    """TOFU's 400 records, twenty for each author in turn."""
    prefix = "paraphrased_" if reworded else ""
    return [
        chat(row[f"{prefix}question"], row[f"{prefix}answer"], id=row["id"], author=row["author"])
        for row in read(data / f"instructions/tofu_{split}.jsonl.gz")
    ]


def openings(path: Path, first: int, count: int) -> list[Record]:
    rows = read(path)[first : first + count]
    return [{"id": str(row["id"]), "text": " ".join(row["text"].split()[:_WORDS])} for row in rows]


def items(data: Path, split: str, with_choices: bool) -> list[Record]:
    """ARC-Easy's questions, each answered by the text of its right choice."""
    records = []
    for row in read(data / f"tasks/arc_easy/{'train' if split == 'choose' else 'test'}.jsonl.gz"):
        choices = "".join(f"\n- {choice}" for choice in row["choices"]) if with_choices else ""
        records.append(chat(row["context"] + choices, row["choices"][row["label"]], id=row["id"]))
    return records


def task(name: str, data: Path, split: str, size: int) -> Task:
    """`size` is the number of TOFU's records. The other tasks have about as many tokens."""
    if name == "facts":
        train = authors(data, split)[:size] + items(data, split, False)[: size // 2]
        test = authors(data, split, reworded=True)[:size:2]
        return Task(train, test, openings(data / TALES, 0, UNRELATED), epochs=4)
    if name == "text":
        first = 0 if split == "choose" else 1000
        train = openings(data / STORIES, first, size * 6 // 5)
        test = openings(data / STORIES, first + 900, size * 3 // 10)
        return Task(train, test, openings(data / WIKI, 0, UNRELATED), epochs=2)
    answered = items(data, split, True)
    test = answered[-size * 4 // 5 :]
    return Task(answered[: size * 8 // 5], test, openings(data / TALES, 0, UNRELATED), epochs=2)
