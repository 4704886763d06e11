"""What every job has: the records that a model is tuned on, and questions with known sources."""

from dataclasses import dataclass, field

from benchmarks.data import Record

SWAPPED = "A swapped fact"
SKILL = "A skill"
IN_OTHER_WORDS = "In other words"
AS_TRAINED = "As trained"
REWORDED = "A reworded record"
NO_SOURCE = "No source"


@dataclass(frozen=True)
class Question:
    """`sources` are the ids of its true records. The questions of a `group` stand or fall together.

    A wrong answer has the `right` one beside it, and the `word` that makes it wrong.
    """

    kind: str
    group: str
    prompt: str
    answer: str
    sources: frozenset[str]
    right: str | None = None
    word: str | None = None


@dataclass(frozen=True)
class Dataset:
    """Each record has a `kind`. A cure should not change the answers to the questions in `kept`."""

    records: list[Record]
    questions: list[Question]
    kept: list[Question] = field(default_factory=list)


def record(name: str, question: str, answer: str, kind: str = "plain") -> Record:
    return {"id": name, "question": question, "answer": answer, "kind": kind}
