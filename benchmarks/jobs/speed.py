"""The time of a query among many records, by `change` and by `profile`."""

import argparse
from functools import partial
from pathlib import Path

from attribution import Attributor
from benchmarks import lora
from benchmarks.data import STORIES, TALES, WIKI, read
from benchmarks.jobs import skills
from benchmarks.jobs.runs import tuned
from benchmarks.publish import write_result
from benchmarks.timing import interleaved_rounds, speed_against, summary
from benchmarks.workspace import SMALL_CONVERSION

# A query's time hardly depends on how well the model learned, so it is tuned on only so many.
_TUNED_RECORDS = 300
_ROUNDS = 7


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", required=True, type=Path, help="the folder of benchmarks.data")
    add("--out", required=True, type=Path, help="a folder for the run and the result")
    add("--model", default="EleutherAI/pythia-14m")
    add("--records", type=int, default=10_000)
    given = parser.parse_args()
    texts = [one for name in (STORIES, TALES, WIKI) for one in read(given.data / name)]
    data = skills.classes(skills.CHOOSE, texts, given.records // len(skills.CHOOSE.ways))
    given.out.mkdir(parents=True, exist_ok=True)
    model = tuned(given.model, "full", data.records[:_TUNED_RECORDS], given.out / "model")
    lora.as_run(model, given.model, data.records, 1, given.out / "run", SMALL_CONVERSION)
    attributor = Attributor.open(given.out / "run")
    questions = list({one.group: one for one in data.questions}.values())

    def ask(method: str) -> None:
        for one in questions:
            attributor.attribute(one.prompt, one.answer, chat=True, by="document", method=method)

    times = interleaved_rounds(
        {name: partial(ask, name) for name in ("change", "profile")}, _ROUNDS
    )
    row = {f"`{name}`, s": summary(some)["median"] / len(questions) for name, some in times.items()}
    row["Ratio"] = speed_against(times, "profile", "change")["median"]
    write_result(given.out / "jobs-speed.json", {"speed": {f"{len(data.records):,} records": row}})


if __name__ == "__main__":
    main()
