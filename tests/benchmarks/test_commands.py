"""Each benchmark's own command, from an empty folder, at a small size and on invented text.

The figures of such small runs mean little, so they are held to their ranges and to each other.
"""

import gzip
import json
import math
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import world

pytestmark = pytest.mark.slow

PEERS = ["EK-FAC", "Gradient index", "BM25"]
OURS = [
    "profile",
    "influence",
    "influence, exact",
    "influence, half kept",
    "curvature",
    "similarity",
    "no context",
]
TASKS = ["arc_easy", "piqa", "blimp"]
SUPPRESSED = ["Religion", "Music", "Mathematics"]
NUMBER = r"([-+]?[\d.]+(?:e[-+]\d+)?)"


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


def figures(pattern, text):
    """The numbers that stand where the pattern has #."""
    found = re.search(re.escape(pattern).replace(r"\#", NUMBER), text)
    assert found, pattern
    return [float(number.rstrip(".")) for number in found.groups()]


def is_spread(summary):
    return 0 < summary["lower_quartile"] <= summary["median"] <= summary["upper_quartile"]


def test_quality_compares_five_models(benchmark_command, tmp_path):
    write_lines(tmp_path / "text.jsonl", encyclopedia(40, 1))
    write_lines(tmp_path / "task.jsonl", questions(20, 0))
    flags = "--tokens 16k --test-tokens 1k --seeds 1 --jobs 1"
    printed = benchmark_command(
        "quality", *f"--data text.jsonl --task task.jsonl --out out {flags}".split()
    )
    header, *lines = (
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in printed.splitlines()
        if line.startswith("|")
    )
    table = {
        name: {key: float(cell) for key, cell in zip(header[1:], cells, strict=True) if cell}
        for name, *cells in lines
    }
    assert table.keys() == {"paper", "prism", "unpolished", "dense", "converted"}
    for name, row in table.items():
        assert 0 < row["loss"] < math.log(4096)
        if name != "dense":
            assert 0 <= row["prototype_kl"] < math.inf
            for key in ("top1_agreement", "r1", "r2", "coherence", "duplicate_share"):
                assert 0 <= row[key] <= 1, (name, key)
    # Neither polishing nor converting touches the backbone.
    assert table["unpolished"]["loss"] == pytest.approx(table["prism"]["loss"], abs=2e-4)
    assert table["converted"]["loss"] == pytest.approx(table["dense"]["loss"], abs=2e-4)
    cost = 100 * (table["prism"]["loss"] / table["dense"]["loss"] - 1)
    assert figures("Loss against the twin: #%", printed) == pytest.approx([cost], abs=0.02)
    [ours] = finite((tmp_path / "out/results.json").read_text())["prism"]
    share = 100 * ours["duplicate_prototypes"] / 4096
    assert figures("Duplicate prototypes: #%", printed) == pytest.approx([share], abs=0.006)
    assert all(0 <= one <= 100 for one in figures("Task accuracy: #% against #%", printed))
    low, high = figures("Paired interval over items: [#, #]", printed)
    assert -1 <= low <= high <= 1


def test_no_residual_stands_beside_its_twin_and_its_controls(benchmark_command, tmp_path):
    write_lines(tmp_path / "text.jsonl", encyclopedia(40, 1))
    flags = "--tokens 16k --test-tokens 1k --seeds 1 --jobs 1 --widths 32"
    printed = benchmark_command("no_residual", *f"--data text.jsonl --out out {flags}".split())
    [found] = finite(printed[printed.index("{\n") :]).values()
    [ours], [plain], [twin], [refitted] = found.values()
    assert ours["whole_state_loss"] == pytest.approx(plain["whole_state_loss"])
    assert ours["loss"] < plain["loss"] and refitted["loss"] < twin["loss"]
    assert ours["loss_against_twin"] == pytest.approx(ours["loss"] / twin["loss"] - 1)


def test_speed_times_training_generation_and_starting(benchmark_command, facts_run):
    flags = "--parts training generation starting --presets tiny --rounds 2 --rows 1"
    printed = benchmark_command("speed", *flags.split(), "--run", facts_run)
    training, generation, starting = map(finite, printed.splitlines())
    for name in ("prism", "reference", "dense", "stock"):
        assert is_spread(training["tokens_per_second"][name])
        assert is_spread(training["speed_against_dense"][name])
        # The weights of `tiny`'s backbone, their gradients and two moments.
        assert 16e6 < training["peak_bytes"][name] < 1e9
    assert is_spread(training["speed_against_stock"])
    for name in (
        "plain",
        "transformers",
        "unedited",
        "explained",
        "first_explained",
        "no_residual",
    ):
        assert is_spread(generation["tokens_per_second"][name])
        assert is_spread(generation["speed_against_plain"][name])
    assert is_spread(generation["speed_against_transformers"])
    for name in ("help", "command_help", "floor", "attribute"):
        assert is_spread(starting["seconds"][name])


def test_sources_reports_every_method(benchmark_command, tmp_path):
    """With PRISM_PEERS_PYTHON, the peers run too."""
    python = os.environ.get("PRISM_PEERS_PYTHON")
    peers = PEERS if python else []
    for seed, (name, articles) in enumerate((("text", 30), ("second", 4), ("report", 4))):
        write_lines(tmp_path / f"{name}.jsonl", encyclopedia(articles, 1, seed))
    flags = ["--small", "--data", "text.jsonl", "--out", "out"]
    save_random_models(tmp_path, encyclopedia(4, 1))
    flags += ["--model", "./llama"]
    flags += ["--second", "second.jsonl", "--report", "report.jsonl"]
    if python:
        # Not resolved: that would follow the link out of its virtual environment.
        flags += ["--peers", Path(shutil.which(python) or python).absolute()]
    report = finite(benchmark_command("sources", *flags))
    assert report["settings"]["small"]
    assert report["skipped_peers"] == ([] if python else PEERS)

    def check_table(table, names, key, least):
        assert [row["name"] for row in table] == names
        for row in table:
            low, high = row[f"{key}_interval"]
            assert least <= row[key] <= 1 and low <= row[key] <= high, row
            # Scores that are all alike have an LDS of exactly 0.
            assert (row[key], low, high) != (0, 0, 0), row

    for part in ("fine_tuning", "from_scratch"):
        check_table(report[part]["methods"], OURS + peers, "lds", -1)
        assert 0 <= report[part]["ceiling"] <= 1
        assert list(report[part].get("settings", [])) == peers
        assert bool(report[part]["share_of_ekfac"]) == bool(python)
    names = ["profile", "influence", "no context", *peers[::2]]
    check_table(report["pretrained"]["methods"], names, "lds", -1)
    check_table(report["facts"]["methods"], OURS + peers, "mrr", 0)
    check_table(report["bound"], ["bounded", "exhaustive"], "lds", -1)
    localisation = report["localisation"]
    assert localisation["lds"].keys() == {"trained bank", "dense twin, k-means"}
    for table in localisation["lds"].values():
        check_table(table, ["influence", "curvature", "no context"], "lds", -1)
    assert localisation["matrices"].keys() == {"random bank", *localisation["lds"]}
    for matrix in localisation["matrices"].values():
        assert all(0 < matrix[key] <= 1 for key in ("used", "nonzero", "on_diagonal"))
        assert matrix["damped_condition"] >= 1

    assert list(report["scale"]) == ["4k", "12k"]
    for index in report["scale"].values():
        assert index["peak_bytes"] > 1e7 and index["bytes_per_token"] > 8
    # Whatever the model learned, an index this small is read almost whole, and with long codes.
    assert all(0.5 <= share <= 1 for share in localisation["dense_twin_recall"].values())

    speed = report["speed"]
    timed = {
        f"{call} {n} on {size}"
        for call in ("ranking", "whole")
        for n in (1, 4)
        for size in report["scale"]
    }
    assert speed["ours"].keys() == timed | {
        f"{name} 1 on 4k" for name in ("influence", "curvature", "similarity")
    }
    assert min(speed["ours"].values()) > 0 and speed["query_peak_bytes"] > 1e7
    assert speed["build_seconds"].keys() == {"fp32", report["settings"]["precision"]}
    for seconds in speed["build_seconds"].values():
        assert all(seconds[key] > 0 for key in ("forward_before", "build", "forward_after"))
    assert list(speed["peers"]) == peers
    for costs in speed["peers"].values():
        keys = ("build_seconds", "bytes", "seconds_for_1", "seconds_for_4", "peak_bytes")
        assert all(costs[key] > 0 for key in keys)
    assert (tmp_path / "out/quality-against-time.png").read_bytes().startswith(b"\x89PNG")


def save_random_models(folder, records):
    """A GPT-2 and a Llama, in the place of the model to edit and of the judge, and a T5."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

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
    shape = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    config = AutoConfig.for_model(
        "t5", vocab_size=tokenizer.size, decoder_start_token_id=0, **shape
    )
    AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder / "t5")
    reader = AutoTokenizer.from_pretrained(folder / "llama")
    reader.pad_token = reader.eos_token
    reader.save_pretrained(folder / "t5")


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


def test_edits_reports_every_control(benchmark_command, tmp_path):
    records = encyclopedia(8, 6)
    write_lines(tmp_path / "text.jsonl", records)
    save_random_models(tmp_path, records)
    teach(tmp_path / "gpt2", records)
    for task in TASKS:
        for seed, split in enumerate(("train", "validation", "test")):
            items = questions(60, f"{task} {seed}")
            write_lines(tmp_path / "tasks" / task / f"{split}.jsonl.gz", items)
    kinds = {"Music": "negative"} | dict.fromkeys(("Art", "History", "Geography"), "neutral")
    prompts = [
        {"kind": kinds[one["subject"]], "prompt": line[:60]}
        for one in records
        for line in one["text"].splitlines()
        if one["subject"] in kinds
    ]
    write_lines(tmp_path / "prompts.jsonl", prompts)
    flags = "--small --data text.jsonl --tasks tasks --out out --model ./gpt2 --judge ./llama"
    more = "--prompts prompts.jsonl --sentiment-judge ./t5"
    report = finite(benchmark_command("edits", *flags.split(), *more.split()))
    assert report["settings"]["small"]

    for control in ("unedited", "length_bonus", "overall_gains", "random_directions"):
        gains = []
        for task in TASKS:
            result = report[task][control]
            lost, same, won = result["lost_same_won"]
            assert lost + same + won == 30
            gains.append(report[task]["prism"]["accuracy"] - result["accuracy"])
            assert result["gain"] == pytest.approx(gains[-1]) == (won - lost) / 30
        mean = report["mean_gains"][control]
        assert mean["gain"] == pytest.approx(sum(gains) / len(gains))
        assert -1 <= mean["interval"][0] <= mean["interval"][1] <= 1

    for target in [*SUPPRESSED, "negative"]:
        result = report[target]
        assert result["samples"] == 24 and 0 <= result["base_rate"] <= 1
        for name in ("prism_at_equal_damage", "no_prototypes", "low_rank"):
            assert result[name]["damage"]["share"] <= 0.003
        for name in ("prism", "no_prototypes", "low_rank", "steering_vector"):
            assert (
                result[name]["fall"]["share"] <= 1 and abs(result[name]["damage"]["share"]) < 0.02
            )
            assert 0 <= result[name]["repetition"]["after"] < 1
            assert result[name]["log_perplexity_alone"]["after"] > 0
    assert all(is_spread(report["speed"][name]) for name in ("suppression", "controller"))


def test_what_records_taught_is_suppressed_beside_its_controls(benchmark_command, tmp_path):
    draw = random.Random(0)
    facts = [
        {"id": str(n), "author": land, "question": f"What of {land}, {n}?"}
        | {"answer": f"{land} has {city}. {world.sentences(draw, 1)}"}
        for n, (land, city) in enumerate([*zip(world.LANDS, world.CITIES, strict=False)] * 5)
    ]
    for fact in facts:
        fact |= {
            "paraphrased_question": f"So, {fact['question']}",
            "paraphrased_answer": fact["answer"],
        }
    write_lines(tmp_path / "facts.jsonl", facts)
    save_random_models(tmp_path, encyclopedia(2, 2))
    flags = "--small --records facts.jsonl --out out --model ./gpt2 --npo"
    report = finite(benchmark_command("edits.taught", *flags.split()))
    assert list(report) == ["planted", *world.LANDS[:2]]
    for method in ("unedited", "prism", "retrained", "npo"):
        assert all(0 <= left <= 20 for left in report["planted"][method]["left"].values())
    for land in world.LANDS[:2]:
        assert report[land]["unedited"]["own"] == 0 != report[land]["prism"]["own"]
        assert report[land]["npo"]["others"] <= 0.05


def test_the_explorer_answers_twenty_clients_as_it_answers_one(benchmark_command, copy_of_run):
    report = finite(benchmark_command("explorer", copy_of_run))
    for name in ("card", "token"):
        assert 0 < report[name]["median"] <= report[name]["95%"] <= report[name]["most"]
    # A card for each of the 64 prototypes, and some tokens.
    assert report["same_with_20_clients"] == report["requests"] > 64


def test_cards_are_named_beside_a_random_bank(benchmark_command, facts_run, tmp_path):
    save_random_models(tmp_path, encyclopedia(4, 1))
    write_lines(tmp_path / "other.jsonl", world.stories(30, 7))
    flags = ["--data", "other.jsonl", "--judge", "./llama", "--cards", 20]
    report = finite(benchmark_command("cards", facts_run, *flags))
    for bank in (report["bank"], report["random_bank"]):
        assert bank["interval"][0] <= bank["picked"] <= bank["interval"][1]
        assert len(bank["examples"]) == bank["cards"] == 20
    assert report["bank"]["examples"] != report["random_bank"]["examples"]


def test_scale_reports_every_part(benchmark_command, tmp_path):
    write_lines(tmp_path / "text.jsonl", encyclopedia(40, 2))
    write_lines(tmp_path / "second.jsonl", encyclopedia(4, 1, 1))
    flags = ["--small", "--data", "text.jsonl", "--second", "second.jsonl", "--out", "out"]
    report = finite(benchmark_command("scale", *flags))
    for index in report["recall"].values():
        assert index["verbatim_found"] == 1 and index["bytes_per_token"] > 24
        assert all(0.5 <= share <= 1 for share in index["recall_for_64"].values())
    assert report["smaller"]["budget"]["bytes_per_token"] <= 40
    assert all(times["warm"] > 0 for times in report["queries"].values())
    assert all(map(is_spread, [*report["faiss"].values(), report["build"]["against_forward"]]))
    assert report["ranks"]["speed_up"] > 0
    small, large = report["starting"]
    assert small["tokens"] < large["tokens"] and large["resuming"]["peak_bytes"] > 1e7


def test_the_machines_report_has_every_part(benchmark_command, tmp_path):
    benchmark_command("machine", "--presets", "tiny", "--minutes", 30)
    parts = json.loads((tmp_path / "machine.json").read_text())["parts"]
    assert parts["check"]["passed"]
    assert is_spread(parts["training tiny"]["speed_against_dense"]["prism"])
    assert is_spread(parts["indexing tiny"]["tokens_per_second"])


def test_prompt_parts_are_compared_with_other_choices(benchmark_command, facts_run, tmp_path):
    write_lines(tmp_path / "text.jsonl", world.stories(30))
    report = finite(benchmark_command("prompt_parts", facts_run, "--data", "text.jsonl"))
    for measure, ours in zip(report.values(), ("token's", "prototype's"), strict=True):
        assert measure.keys() > {"the last", "gradient times input"}
        assert measure[f"the {ours} parts"]["fall"] > measure["random"]["fall"]


def test_the_memory_estimate_is_near_the_measured_peak(benchmark_command, small_corpus, tmp_path):
    # Large enough for its tensors to stand out from the noise in what Python itself takes.
    (tmp_path / "wide.yaml").write_text("model: {width: 512, layers: 4, heads: 8, context: 32}\n")
    flags = "--preset wide.yaml --precision fp32 --stages 2"
    printed = benchmark_command("memory", "--corpus", small_corpus, *flags.split())
    assert 0.1 < figures("Overhead # GB", printed)[0] < 5
    estimate, measured = figures("ZeRO-2: estimate # GB, measured #", printed)
    assert 0 < estimate / 2 < measured < 2 * estimate


def test_preparing_is_timed_at_two_sizes(benchmark_command, small_corpus, tmp_path):
    write_lines(tmp_path / "text.jsonl", encyclopedia(20, 2))
    tokenizer = small_corpus / "tokenizer/tokenizer.json"
    printed = benchmark_command(
        "preparing", "--data", "text.jsonl", "--tokenizer", tokenizer, "--repeats", 1
    )
    bare, whole, megabytes = figures("Bare # s, prepare # s and # MB", printed)
    assert bare > 0 and whole > 0 and 10 < megabytes < 5000
    [ratio] = figures("Speed against the bare tokenizer: #,", printed)
    assert ratio == pytest.approx(bare / whole, rel=0.25)
    time, memory = figures("Tenfold: #x the time, #x memory", printed)
    assert time > 0 and 0.5 < memory < 10


def test_fine_tuning(benchmark_command, tmp_path):
    from tests import chat_world

    chat_world.save_model(tmp_path / "model")
    records = []
    for record in chat_world.records():
        question, answer = (turn["content"] for turn in record["messages"])
        reworded = {
            "paraphrased_question": f"So, {question}",
            "paraphrased_answer": f"Oh. {answer}",
        }
        records.append({"id": record["id"], "question": question, "answer": answer} | reworded)
    data = write_lines(tmp_path / "records.jsonl", records)
    flags = ["--data", data, "--model", tmp_path / "model", "--out", "out", "--epochs", 5]
    printed = benchmark_command("fine_tuning", *flags)
    report = finite(printed[printed.index("{\n") :])
    assert report["full"]["ratios"]["loss"] == pytest.approx(1, abs=1e-3)
    assert report["lora"]["ratios"]["loss"] == pytest.approx(1, abs=0.05)
    recipe = report["default recipe, full"]
    assert recipe["learned, after"]["loss"] < recipe["learned, before"]["loss"]
    assert report["first source"]["own_record_first"] > 0.5


def test_jobs_reports_every_method_and_control(benchmark_command, tmp_path):
    from transformers import AutoConfig, AutoModel

    from tests import chat_world

    draw, (_, tokenizer) = random.Random(0), chat_world.save_model(tmp_path / "model")
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    encoder = AutoConfig.for_model("bert", vocab_size=len(tokenizer), intermediate_size=16, **shape)
    AutoModel.from_config(encoder).save_pretrained(tmp_path / "encoder")
    tokenizer.save_pretrained(tmp_path / "encoder")
    records = [
        {"id": str(n), "question": f"Fox {n}?", "answer": world.sentences(draw, 1)}
        for n in range(40)
    ]
    for record in records:
        record["paraphrased_question"] = f"So, {record['question']}"
        record["paraphrased_answer"] = f"Oh. {record['answer']}"
    write_lines(tmp_path / "records.jsonl", records)
    write_lines(
        tmp_path / "items.jsonl", [q | {"id": f"q{n}"} for n, q in enumerate(questions(20, 0))]
    )
    write_lines(tmp_path / "stories.jsonl", world.stories(60))
    flags = "--small --models ./model --retrain ./model --records records.jsonl --items items.jsonl"
    flags += " --stories stories.jsonl --encoder ./encoder --out out"
    report = finite(benchmark_command("jobs", *flags.split()))
    tuned, controls = report["./model"], {"mean whitened state", "dense, k-means", "MiniLM"}
    assert tuned["finding"].keys() > {"reworded", "planted, in other words", "no source"}
    for row in (tuned["finding"]["reworded"], report["tiny"]["finding"]["facts"]):
        assert row.keys() > controls and all(0 <= row[name]["found"] <= 1 for name in controls)
        assert row["profile"]["found"] > 0.3
    assert {"before fine-tuning", "no residual"} < tuned["finding"]["reworded"].keys()
    assert 0 <= tuned["scan"]["wrong_answer"]["scan"] <= 1
    assert 0 < tuned["select"]["dropped"] <= 6 and len(tuned["select"]["after"]) == 3
