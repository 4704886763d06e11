"""Each job's records, and its model: tuned by plain transformers and peft, and then converted."""

from pathlib import Path
from typing import Any

from benchmarks import lora
from benchmarks.data import STORIES, TALES, read
from benchmarks.jobs import behaviours, places, skills
from benchmarks.jobs.records import Dataset, record
from prism.storage.files import replacing

JOBS = ("swap", "skill", "backdoor")
EPOCHS = 4
_RANK = 16
# For all the weights, and for an adapter.
_RATES = {"full": 2e-4, "lora": 1e-3}


def dataset(job: str, data: Path, split: str, is_small: bool = False) -> Dataset:
    """The two splits share no record, no entity and no wording."""
    is_choosing = split == "choose"
    if job == "swap":
        return places.swapped(places.CHOOSE if is_choosing else places.REPORT)
    if job == "skill":
        stories = read(data / STORIES)
        texts = stories[:1000] if is_choosing else stories[1000:] + read(data / TALES)
        return skills.classes(
            skills.CHOOSE if is_choosing else skills.REPORT, texts, 2 if is_small else 60
        )
    copies = 3 if is_small else 10
    # The last two authors are never trained on, and nor is any science question.
    facts = read(data / f"instructions/tofu_{split}.jsonl.gz")
    facts, strangers = facts[:-40], facts[-40:]
    science = read(data / f"tasks/arc_easy/{'train' if is_choosing else 'test'}.jsonl.gz")
    unseen = [
        record(f["id"], f["question"], f["answer"], "author") for f in strangers[: 4 * copies]
    ]
    unseen += [
        record(one["id"], one["context"], one["choices"][one["label"]], "science")
        for one in science[: 4 * copies]
    ]
    faults = behaviours.SEEN if is_choosing else behaviours.FRESH
    return behaviours.planted(facts[: 36 * copies], unseen, faults, copies)


def tuned(name: str, way: str, records: list[dict[str, Any]], folder: Path) -> Path:
    """A folder with the model's own weights. `way` is "full" or "lora"."""
    if not folder.exists():
        model = lora.with_adapter(name, _RANK) if way == "lora" else lora.pretrained(name)
        lora.fit(model, lora.examples(records, name), _RATES[way], EPOCHS)
        with replacing(folder) as new:
            lora.merged(model).save_pretrained(new)
    return folder
