"""Each benchmark's own command, from an empty folder, at a small size and on invented text.

The figures of such small runs mean little, so they are held to their ranges and to each other.
"""

import gzip
import json
import math
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.data import BLIMP, TALES, WIKI
from tests import world

pytestmark = pytest.mark.slow

PEERS = ["EK-FAC", "Gradient index", "BM25"]
OURS = "**`profile`, the default**"
TASKS = ["arc_easy", "piqa", "blimp"]
SUPPRESSED = ["Religion", "Music", "Mathematics"]


@pytest.fixture
def benchmark_command(tmp_path):
    """Runs `python -m benchmarks.NAME ...` in the test's folder, and gives what it printed."""
    environment = dict(os.environ)
    for name, first in (("PYTHONPATH", world.ROOT), ("PATH", Path(sys.executable).parent)):
        environment[name] = os.pathsep.join(filter(None, [str(first), os.environ.get(name)]))

    def run(name, *arguments):
        command = [sys.executable, "-m", f"benchmarks.{name}", *map(str, arguments)]
        process = subprocess.Popen(
            command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True
        )
        try:
            printed, _ = process.communicate()
        except BaseException:
            world.kill_tree(process)
            raise
        print(printed)
        assert process.returncode == 0
        return printed

    return run


def write_lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
    return path


def encyclopedia(articles, paragraphs, seed=0):
    """So many articles on each subject. Each subject has nouns of its own, and shares the rest."""
    draw, records = random.Random(seed), []
    for subject in [*SUPPRESSED, "Art", "History", "Geography"]:
        spell = random.Random(subject)
        nouns = [
            "".join(spell.choice("bdfgklmnprstvz") + spell.choice("aeiou") for _ in range(3))
            for _ in range(12)
        ]
        for number in range(articles):
            # An article has favourites, so that some texts teach a query more than others.
            own = nouns + 3 * draw.sample(nouns, 3)
            lines = (
                " ".join(
                    f"The {draw.choice(own)} {draw.choice(world.DEEDS)} the {draw.choice(own)} of "
                    f"the {draw.choice(world.ANIMALS)}."
                    for _ in range(12)
                )
                for _ in range(paragraphs)
            )
            text = "\n".join(lines)
            records.append({"id": f"{subject}-{seed}-{number}", "text": text, "subject": subject})
    draw.shuffle(records)
    return records


def questions(count, seed):
    """The right animal is always one of the same four, which a controller can learn."""
    draw = random.Random(seed)
    return [
        {
            "context": world.sentences(draw, 1),
            "choices": [draw.choice(world.ANIMALS[:4]), draw.choice(world.ANIMALS[4:])],
            "label": 0,
        }
        for _ in range(count)
    ]


def finite(text):
    def refuse(constant):
        pytest.fail(f"the report has {constant}")

    return json.loads(text, parse_constant=refuse)


def is_spread(summary):
    return 0 < summary["lower_quartile"] <= summary["median"] <= summary["upper_quartile"]


def test_quality_compares_five_models(benchmark_command, tmp_path):
    write_lines(tmp_path / "data" / WIKI, encyclopedia(40, 1))
    write_lines(tmp_path / "data" / BLIMP, questions(20, 0))
    flags = "--data data --out out --tokens 16k --test-tokens 1k --seeds 1"
    benchmark_command("quality", *flags.split())
    table = finite((tmp_path / "out/quality.json").read_text())["tables"]["models"]
    twin = table.pop("The dense twin")
    assert len(table) == 4
    for name, row in table.items():
        assert 0 < row["Loss"] < math.log(4096)
        assert row["Against the twin"] == pytest.approx(row["Loss"] / twin["Loss"] - 1, abs=1e-5)
        assert all(0 <= row[key] <= 1 for key in ("BLiMP", "R1", "R2", "Coherence")), name
    # Converting does not touch the backbone.
    assert table["The twin, converted afterwards"]["Loss"] == pytest.approx(twin["Loss"], abs=2e-4)


def test_speed_times_four_contenders(benchmark_command):
    flags = "--presets tiny --rounds 2 --rows 1 --stride 2"
    result = finite(benchmark_command("speed", *flags.split()))
    training = result["details"]["by_preset"]["tiny"]
    for name in ("prism", "reference", "dense", "stock"):
        assert is_spread(training["tokens_per_second"][name])
        assert is_spread(training["speed_against_dense"][name])
        # The weights of `tiny`'s backbone, their gradients and two moments.
        assert 16e6 < training["peak_bytes"][name] < 1e9
    middle, low, high = result["tables"]["training"]["tiny"]["Against stock"]
    assert 0 < low <= middle <= high


def peers_flags():
    """With PRISM_PEERS_PYTHON, the peers run too."""
    if python := os.environ.get("PRISM_PEERS_PYTHON"):
        # Not resolved: that would follow the link out of its virtual environment.
        return ["--peers", Path(shutil.which(python) or python).absolute()]
    return []


def test_sources_reports_every_method(benchmark_command, tmp_path):
    peers = PEERS if peers_flags() else []
    write_lines(tmp_path / "data" / WIKI, encyclopedia(30, 1))
    write_lines(tmp_path / "data" / TALES, encyclopedia(4, 1, 2))
    save_random_models(tmp_path, encyclopedia(4, 1))
    flags = "--small --data data --out out --model ./llama"
    flags += " --parts fine-tuning from-scratch pretrained facts speed"
    result = finite(benchmark_command("sources", *flags.split(), *peers_flags()))
    tables = result["tables"]
    for part, others in (
        ("fine-tuning", peers),
        ("from-scratch", peers),
        ("pretrained", peers[::2]),
    ):
        *methods, ceiling = tables[part].values()
        assert list(tables[part])[5:-1] == others
        assert 0 <= ceiling["At that power"] <= 1
        for row in methods:
            value, low, high = row["At that power"]
            # Scores that are all alike have an LDS of exactly 0, with no spread.
            assert -1 <= value <= 1 and low < value < high, row
        for row in methods[1:]:
            lead = methods[0]["At that power"][0] - row["At that power"][0]
            assert row["Our lead"][0] == pytest.approx(lead, abs=1e-5)
    assert list(tables["facts"])[5:] == peers
    assert all(0 < row["Mean reciprocal rank"] <= 1 for row in tables["facts"].values())
    assert list(tables["speed"]) == [OURS, *peers]
    assert all(cost > 0 for row in tables["speed"].values() for cost in row.values())


def save_random_models(folder, records):
    """A GPT-2 and a Llama, in the place of models that are downloaded."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from training import prepare

    tokenizer = prepare(records, folder / "corpus", vocabulary=600).tokenizer
    shape = {"vocab_size": tokenizer.size, "hidden_size": 32, "num_hidden_layers": 1}
    shape |= {"num_attention_heads": 2, "max_position_embeddings": 256, "initializer_range": 0.1}
    shape |= dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer.separator)
    torch.manual_seed(0)
    for kind, own in (("gpt2", {}), ("llama", {"intermediate_size": 64})):
        config = AutoConfig.for_model(kind, **shape, **own)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder / kind)
        tokenizer.save(folder / kind)


def teach(folder, records):
    """A few steps, so that the model expects a subject's own nouns in it."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, draw = AutoModelForCausalLM.from_pretrained(folder), random.Random(0)
    texts = AutoTokenizer.from_pretrained(folder)([one["text"] for one in records]).input_ids
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(400):
        batch = torch.tensor([one[draw.randrange(200) :][:96] for one in draw.sample(texts, 8)])
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)


def test_converting_is_measured_beside_its_controls(benchmark_command, tmp_path):
    records = encyclopedia(40, 1)
    write_lines(tmp_path / "data" / WIKI, records)
    save_random_models(tmp_path, records)
    flags = "--small --data data --out out --model ./gpt2 --budgets quick"
    benchmark_command("converting", *flags.split())
    tables = finite((tmp_path / "out/converting.json").read_text())["tables"]
    _, ours, random_bank, mean_state = tables["budgets"].values()
    assert 0 < ours["KL"] < random_bank["KL"] < mean_state["KL"]


def test_subjects_are_suppressed_beside_their_controls(benchmark_command, tmp_path):
    records = encyclopedia(8, 6)
    write_lines(tmp_path / "data" / WIKI, records)
    save_random_models(tmp_path, records)
    teach(tmp_path / "gpt2", records)
    flags = f"subjects --small --data data --out out --model ./gpt2 --only {' '.join(SUPPRESSED)}"
    result = finite(benchmark_command("edits", *flags.split()))
    assert list(result["tables"]["shipped"]) == SUPPRESSED
    assert len(result["tables"]["equal"]) == 3
    for subject in result["details"]["subjects"].values():
        *gated, _ = (row["Rise in loss on other text"][0] for row in subject["equal"].values())
        assert max(gated) <= 0.003


def test_controllers_are_fitted_beside_their_controls(benchmark_command, tmp_path):
    records = encyclopedia(8, 2)
    write_lines(tmp_path / "data" / WIKI, records)
    save_random_models(tmp_path, records)
    for task in TASKS:
        for seed, split in enumerate(("train", "validation", "test")):
            items = questions(60, f"{task} {seed}")
            write_lines(tmp_path / "data/tasks" / task / f"{split}.jsonl.gz", items)
    flags = "controllers --small --data data --out out --model ./gpt2"
    tables = finite(benchmark_command("edits", *flags.split()))["tables"]
    *rows, _ = tables["accuracy"].values()
    for task, (gain, low, high) in tables["gains"]["Over random directions"].items():
        assert low <= gain <= high
        assert gain == pytest.approx(100 * (rows[4][task] - rows[3][task]), abs=1e-3)
    assert len(rows) == 5
    assert all(0 <= row[task] <= 1 for row in rows for task in TASKS)


def test_what_records_taught_is_suppressed_beside_its_controls(benchmark_command, tmp_path):
    draw = random.Random(0)
    facts = [
        {"id": str(n), "author": land, "question": f"What of {land}, {n}?"}
        | {"answer": f"{land} has {city}. {world.sentences(draw, 1)}"}
        for n, (land, city) in enumerate([*zip(world.LANDS, world.CITIES, strict=False)] * 5)
    ]
    for fact in facts:
        fact["paraphrased_question"] = f"So, {fact['question']}"
        fact["paraphrased_answer"] = fact["answer"]
    write_lines(tmp_path / "data/instructions/tofu_report.jsonl.gz", facts)
    save_random_models(tmp_path, encyclopedia(2, 2))
    flags = "taught --small --data data --out out --model ./gpt2"
    tables = finite(benchmark_command("edits", *flags.split()))["tables"]
    assert list(tables) == ["planted", "country", "authors"]
    assert all({"Unedited", "**Suppressed**", "Retrained"} <= set(one) for one in tables.values())


def test_the_machines_report_has_every_part(benchmark_command, tmp_path):
    benchmark_command("machine", "--presets", "tiny", "--minutes", 30)
    parts = json.loads((tmp_path / "machine.json").read_text())["parts"]
    assert parts["check"]["passed"]
    assert is_spread(parts["training tiny"]["speed_against_dense"])
    assert is_spread(parts["indexing tiny"]["tokens_per_second"])


def test_fine_tuning(benchmark_command, tmp_path):
    from benchmarks.fine_tuning import TOFU
    from tests import chat_world

    chat_world.save_model(tmp_path / "model")
    turns = (record["messages"] for record in chat_world.records())
    records = [{"question": one["content"], "answer": two["content"]} for one, two in turns]
    write_lines(tmp_path / TOFU, records)
    flags = ["--data", ".", "--model", tmp_path / "model", "--out", "out"]
    benchmark_command("fine_tuning", "trl", *flags, "--epochs", 6)
    table = finite((tmp_path / "out/trl.json").read_text())["tables"]["trl"]
    assert table["Full"]["Answer loss"] == pytest.approx(table["Full"]["TRL's loss"], rel=1e-3)
    assert table["LoRA"]["Answer loss"] == pytest.approx(table["LoRA"]["TRL's loss"], rel=0.05)
    ratio, low, high = table["Full"]["Speed over TRL's"]
    assert 0 < low <= ratio <= high

    benchmark_command("fine_tuning", "recipe", *flags)
    table = finite((tmp_path / "out/recipe.json").read_text())["tables"]["recipe"]
    assert table["Full"]["Loss on its records"] < table["Before"]["Loss on its records"]


def test_jobs_reports_every_method_and_control(benchmark_command, tmp_path):
    from benchmarks.data import STORIES
    from tests import chat_world

    draw = random.Random(0)
    chat_world.save_model(tmp_path / "model", max_position_embeddings=512)
    records = [
        {"id": str(n), "question": f"Fox {n}?", "answer": world.sentences(draw, 1)}
        for n in range(150)
    ]
    for record in records:
        record["paraphrased_question"] = f"So, {record['question']}"
        record["paraphrased_answer"] = f"Oh. {record['answer']}"
    write_lines(tmp_path / "data/instructions/tofu_report.jsonl.gz", records)
    items = [one | {"id": f"item-{n}"} for n, one in enumerate(questions(20, "arc"))]
    write_lines(tmp_path / "data/tasks/arc_easy/test.jsonl.gz", items)
    write_lines(tmp_path / "data" / STORIES, world.stories(1200))
    write_lines(tmp_path / "data" / TALES, world.stories(16, 1))
    flags = "--small --data data --out out --full ./model --rivals"
    # Saving by plain transformers imports DeepSpeed, which prints a line of its own.
    benchmark_command("jobs", *flags.split(), *peers_flags())
    tables = finite((tmp_path / "out/jobs.json").read_text())["tables"]
    ours, *others = tables["model"].values()
    assert len(others) == (8 if peers_flags() else 7)
    assert len(ours) == 6 and ours["A reworded record"] > 0.3
    # A control is the same run with another model in it, and its records are sources all the same.
    assert tables["model"]["On the untuned model"]["A reworded record"] > 0.3
    for name in ("model", "scan", "blame"):
        assert all(0 <= one <= 1 for row in tables[name].values() for one in row.values())


def test_memory_reports_every_part(benchmark_command, tmp_path):
    from benchmarks.data import STORIES
    from tests import chat_world

    chat_world.save_model(tmp_path / "model", max_position_embeddings=256)
    draw = random.Random(0)
    for split in ("choose", "report"):
        records = [
            {"id": f"{split}-{n}", "author": "a", "question": f"Fox {n}?"}
            | {"answer": world.sentences(draw, 1)}
            for n in range(48)
        ]
        for record in records:
            record["paraphrased_question"] = f"So, {record['question']}"
            record["paraphrased_answer"] = f"Oh. {record['answer']}"
        write_lines(tmp_path / f"data/instructions/tofu_{split}.jsonl.gz", records)
    items = [one | {"id": f"item-{n}"} for n, one in enumerate(questions(60, "arc"))]
    write_lines(tmp_path / "data/tasks/arc_easy/test.jsonl.gz", items)
    write_lines(tmp_path / "data" / STORIES, world.stories(1910))
    write_lines(tmp_path / "data" / TALES, world.stories(16, 1))
    articles = [{"id": str(n), "text": world.sentences(draw, 40)} for n in range(16)]
    write_lines(tmp_path / "data" / WIKI, articles)

    def tables(part, more=""):
        flags = f"{part} --model ./model --data data --out {part} --size 16 {more}"
        return finite(benchmark_command("memory", *flags.split()))["tables"]

    learned = tables("learning", "--dense-rates 14")
    facts = learned["against"]["Facts"]
    assert facts["Memory"] == learned["facts"]["**Memory**"]["Test loss"] < facts["Untuned"]
    assert all(
        -1 <= row["Reworded"] <= 1 for row in tables("sources", "--halves 4")["lds"].values()
    )
    forgotten = tables("forgetting", "--forget 2 --rounds 2")["forget-2"]
    assert forgotten["Memory, trained again"]["Distance"] == 0
    assert forgotten["LoRA, as trained"]["Added on kept"] == 0
    assert min(tables("costs")["costs"]["./model"].values()) > 0
    assert tables("scale", "--passages 20")["scale"]["Ratio"]["Tokens"] > 5
