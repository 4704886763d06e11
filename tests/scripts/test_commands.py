import json
import os
import re
import subprocess
import sys

import pytest
from cyclopts import Token

from prism_scripts.command import parser
from prism_scripts.flags import Preparing, Reading, ReadingQuestions
from prism_scripts.main import COMMANDS, command_named
from tests import world
from training.config.reading import DataOptions, QuestionOptions, ReadOptions


def test_every_command_shows_help_without_importing_torch():
    program = (
        "import sys\n"
        "from prism_scripts.main import COMMANDS, command_named, run_command\n"
        "assert all(run_command(command_named(name), ['--help']) == 0 for name in COMMANDS)\n"
        "assert run_command(command_named('scan'), ['nowhere']) == 2\n"
        "assert 'torch' not in sys.modules"
    )
    shown = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert shown.count("Usage: prism") == len(COMMANDS)


def flags_of(name):
    flags = parser(command_named(name)).assemble_argument_collection(parse_docstring=True)
    return [flag for flag in flags if flag.name != "*"]


def test_every_flag_is_explained():
    shown = [(name, flag) for name in COMMANDS for flag in flags_of(name) if flag.show]
    assert [(name, flag.name) for name, flag in shown if not flag.parameter.help] == []


def test_no_count_is_rounded():
    counts = [
        (name, f.name) for name in COMMANDS for f in flags_of(name) if f.hint in (int, int | None)
    ]
    assert len(counts) > 30
    for name, flag in counts:
        if flag.startswith("--") and flag != "--local-rank":
            app = parser(command_named(name))
            [argument] = (one for one in app.assemble_argument_collection() if one.name == flag)
            with pytest.raises(ValueError, match="whole number"):
                argument.parameter.converter(int, [Token(value="2.5")])


@pytest.mark.parametrize(
    ("flags", "options", "others"),
    [
        (Reading, ReadOptions, set()),
        (ReadingQuestions, QuestionOptions, {"max_documents"}),
        (Preparing, DataOptions, {"vocabulary"}),
    ],
)
def test_every_option_of_the_readers_has_its_flag(flags, options, others):
    assert set(vars(flags())) | others == set(options.model_fields)


@pytest.mark.parametrize("text", ["None", "null", "- a list", "-", '["a"]', "{}", "--chat it is"])
def test_a_value_is_the_text_that_was_typed(prism_command, facts_run, text):
    flags = ["--prompt", text, "--stop", text, "--max-new-tokens", 1, "--json"]
    assert prism_command("generate", facts_run, *flags).json["prompt"] == text


def test_from_a_file_to_a_source_with_the_promised_keys(prism_command, tmp_path):
    data, corpus, run = tmp_path / "my stories é.jsonl", tmp_path / "corpus", tmp_path / "run"
    data.write_text("\n".join(map(json.dumps, world.stories(40))))
    prepared = prism_command("prepare", "--data", data, "--out", corpus, "--json").json
    assert prepared["documents"] == 40

    flags = world.small_flags({"tokens": prepared["tokens"] * 2})
    trained = prism_command("train", "tiny", "--data", corpus, "--out", run, *flags, "--json").json
    assert {"steps", "tokens", "loss", "tokens_per_second"} <= trained.keys()
    indexed = prism_command("index", run, "--json").json
    assert indexed["tokens"] == prepared["tokens"] - prepared["heldout_tokens"]
    assert indexed["bytes"] == sum(map(len, world.snapshot(run / "index").values()))

    sampling = ["generate", run, "--prompt", "The", "--samples", 3, "--seed", 1, "--json"]
    samples = prism_command(*sampling).json["samples"]
    assert len(set(samples)) == 3
    assert prism_command(*sampling).json["samples"] == samples

    query = [run, "--prompt", "The", "--completion", " fox"]
    found = prism_command("attribute", *query, "--by", "document", "--json").json
    texts = {story["id"]: story["text"] for story in world.stories(40)}
    assert found["method"] == "profile"
    assert all(" fox" in texts[source["id"]] for source in found["sources"])
    assert "«fox»" in prism_command("attribute", *query).out
    assert "residual" in prism_command("explain", *query).out
    [card] = prism_command("prototypes", run, "--top", 1, "--json").json["prototypes"]
    assert "Nearest contexts" in prism_command("prototypes", run, card["id"]).out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "--prompt", ""], "prompt is empty"),
        (["generate", "--prompt", "fox " * 99], "context allows 31"),
        (["generate", "--prompt", "a", "--samples", "0"], "--samples is 0"),
        (["explain", "--prompt", "a", "--completion", ""], "completion is empty"),
        (["attribute", "--prompt", "x" * 1_000_001], "limit is 1,000,000"),
        (["attribute", "--prompt", "a", "--top", "10001"], "from 1 to 10,000"),
        (["attribute", "--prompt", "The", "--by", "colour"], "--by takes: passage"),
        (["generate", "--prompt", "--chat"], "--prompt requires"),
        (["generate", "--prompt", "a", "--samples", "2.5"], "not a whole number"),
        (["generate", "--prompt", "a", "--sample", "2"], "--sample"),
        (["prototypes", "64"], "from 0 to 63"),
        (["index", "--data", "nowhere.txt"], "nowhere.txt does not exist"),
    ],
)
def test_a_bad_query_gets_one_message(prism_command, facts_run, arguments, message):
    assert message in prism_command(arguments[0], facts_run, *arguments[1:]).error


def test_bad_training_input_gets_one_message_and_leaves_nothing(prism_command, tmp_path):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "broken.jsonl").write_text('{"text": "a"}\n{"text": \n')
    before = world.snapshot(tmp_path)

    def error(name, *flags):
        data = ["--data", tmp_path / name, "--out", tmp_path / "run"]
        return prism_command("train", "tiny", *data, *flags).error

    assert "missing.txt does not exist" in error("missing.txt")
    assert "it is empty" in error("empty.txt")
    assert "broken.jsonl, line 2" in error("broken.jsonl")
    assert 'Did you mean "model.width"' in error("empty.txt", "--set", "model.widht=3")
    assert world.snapshot(tmp_path) == before
    assert not (tmp_path / "run").exists()


def test_a_folder_that_holds_something_else_is_not_overwritten(
    prism_command, copy_of_run, small_corpus
):
    before = world.snapshot(copy_of_run)
    training = ["train", "tiny", "--data", small_corpus, "--out"]
    assert "holds another run" in prism_command(*training, copy_of_run).error
    assert "holds other files" in prism_command(*training, copy_of_run / "trained").error
    assert "would be lost" in prism_command(*training, copy_of_run / "model").error
    assert "holds another run" in prism_command("demo", "--out", copy_of_run).error
    assert world.snapshot(copy_of_run) == before


def test_any_file_of_a_run_that_is_cut_short_gets_one_message_or_does_not_matter(
    prism_command, copy_of_run
):
    query = ["attribute", copy_of_run, "--prompt", "The", "--completion", " fox", "--json"]
    whole = prism_command(*query).json
    for path, content in world.snapshot(copy_of_run).items():
        path.write_bytes(content[: len(content) // 2])
        outcome = prism_command(*query)
        assert outcome.json == whole if outcome.status == 0 else "damaged" in outcome.error, path
        path.write_bytes(content)


def test_the_demo_runs_and_runs_again(prism_command, tmp_path):
    command = ["demo", "--out", tmp_path, "--tokens", "5k"]
    assert all(trace["sources"] for trace in prism_command(*command, "--json").json["attributions"])
    assert "Try next" in prism_command(*command).out


def test_attributing_imports_nothing_that_it_does_not_use(facts_run):
    script = (
        "import sys; from prism_scripts.main import main; status = main();"
        "sys.exit(status or ' '.join({'pandas', 'fastapi', 'deepspeed'} & set(sys.modules)) or 0)"
    )
    subprocess.run(
        [sys.executable, "-c", script, "attribute", facts_run, "--prompt", "The fox"], check=True
    )


@pytest.mark.skipif(sys.platform != "linux", reason="the setting is GNU OpenMP's")
def test_waiting_threads_soon_give_up_their_core(facts_run):
    """Each OpenMP runtime prints the settings that it took, as it loads."""
    environment = {key: value for key, value in os.environ.items() if "OMP_" not in key}
    command = [sys.executable, "-m", "prism_scripts.attribute", facts_run, "--prompt", "The fox"]
    shown = subprocess.run(
        command, env=environment | {"OMP_DISPLAY_ENV": "verbose"}, capture_output=True, text=True
    ).stderr
    spins = [int(count) for count in re.findall(r"GOMP_SPINCOUNT = '(\d+)'", shown)]
    assert spins and max(spins) <= 10_000


def test_no_script_that_is_run_by_path_hides_a_module_of_pythons(tmp_path):
    """`scripts/select.py` has the name of one that pydantic and subprocess need."""
    for script in ("select", "train"):
        command = [sys.executable, world.ROOT / f"scripts/{script}.py", "--help"]
        assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 0


def test_a_users_own_folders_hide_none_of_ours(tmp_path, launch):
    for name in ("training", "attribution", "prism"):
        (tmp_path / name).mkdir()
    (tmp_path / "training/__init__.py").write_text("raise SystemExit('the wrong package')")
    (tmp_path / "notes.txt").write_text("The fox ran to the river.")
    flags = ["prism_scripts.prepare", "--data", "notes.txt", "--vocabulary", "260", "--out"]
    # The launcher runs `python -m`, and puts the working folder on PYTHONPATH too.
    process = launch("--module", *flags, "launched", ranks=1, cwd=tmp_path)
    output, _ = process.communicate(timeout=300)
    assert process.returncode == 0, output
    assert world.snapshot(tmp_path / "launched/shards").keys()
