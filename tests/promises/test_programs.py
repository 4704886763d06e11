"""The programs that released manuals showed, as they were printed. None is ever changed."""

import json
import shlex
from pathlib import Path

import pytest

import prism
from prism_scripts.command import parser
from prism_scripts.main import command_named
from tests import world

RECORDED = Path(__file__).with_name("recorded")

README = """
from attribution import Attributor

found = Attributor.open("runs/mine").attribute("The Nile flows", " north")
for source in found.sources:
    print(source.id, source.score, source.text)
print(*found.notes)  # says so if none of them stands out from chance
"""
ATTRIBUTION = """
import prism
from attribution import Attributor

lm = prism.load("runs/wiki")  # lm.model and lm.tokenizer are transformers objects
lm.generate("The Nile flows", max_new_tokens=20)
lm.explain("The Nile flows", " north")

attributor = Attributor.open("runs/wiki")
for source in attributor.attribute("The Nile flows", " north", by="document", top=5).sources:
    print(source.id, source.score, source.text)
"""
CLEANING = """
import attribution
import training

suspects = attribution.scan("runs/tuned")["documents"]
attribution.select("runs/tuned", questions, "clean.jsonl", top="5%", drop=True, chat=True)
proof = attribution.prove("runs/tuned", training.replayer("runs/tuned"), prompt, chat=True)
"""
CORPORA = """
from training import prepare

corpus = prepare([{"id": "a", "text": "..."}, "a bare string"], "corpora/mine")
"""
EDITS = """
import prism

lm = prism.load("runs/wiki")
edit = prism.Edit.load("quiet.json") + prism.Edit.boost(lm, [7], 0.2)
with lm.edited(edit):
    lm.generate("In 1914")
edited = lm.with_edits(edit)  # a second model on the same weights
"""
FORMATS = """
import faiss
from faiss.contrib.inspect_tools import get_invlist

flags = faiss.IO_FLAG_ONDISK_SAME_DIR | faiss.IO_FLAG_READ_ONLY
index = faiss.read_index("RUN/index/segment-0/lists.faiss", flags)
ids, codes = get_invlist(index.index_ivf.invlists, 12)  # a whole neighbourhood
tokens, positions = ids >> 40, ids & (2**40 - 1)
scores, nearest = index.search(states, 10)  # for each row, the ten nearest in its neighbourhood
"""
TUNED = """
from attribution import Attributor

attributor = Attributor.open("runs/mine")
found = attributor.attribute("Which country is Rome in?", chat=True)
print(found.gain, found.blamed)
# A row for each question, and a column for each of attributor.record_ids().
scores = attributor.score_matrix(questions, chat=True)
"""


@pytest.fixture(scope="module")
def nile_run(shared):
    from attribution import build_index
    from training import train

    def build(out):
        chats = [
            {"id": f"{animal}-{place}", "prompt": f"The {animal}?", "completion": f" In a {place}."}
            for animal in world.ANIMALS
            for place in world.PLACES
        ]
        nile = {"id": "nile", "prompt": "The Nile flows", "completion": " north"}
        changes = {"model.context": 64, "data.holdout": 0, "tokens": 3000}
        train(world.small_config(changes), [nile, *chats], out)
        build_index(out)

    return shared("nile", build)


@pytest.fixture
def run_program(nile_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()
    for name in ("runs/mine", "runs/wiki", "runs/tuned", "RUN"):
        Path(name).symlink_to(nile_run)

    def run(program, **names):
        exec(program, names)
        return names

    return run


@pytest.mark.parametrize("program", [README, ATTRIBUTION], ids=["README", "attribution"])
def test_the_programs_that_print_sources(run_program, program, capsys):
    run_program(program)
    assert "Nile" in capsys.readouterr().out


def test_the_program_that_cleans_data(run_program):
    # With its answer, since what so small a model would write may have no source.
    prompt = [
        {"role": "user", "content": "The fox?"},
        {"role": "assistant", "content": "In a river."},
    ]
    names = run_program(CLEANING, questions=[("The fox?", " In a river.")], prompt=prompt)
    kept = [json.loads(line) for line in Path("clean.jsonl").read_text().splitlines()]
    assert 45 <= len(kept) < 49
    assert names["suspects"] and names["proof"]["loss"] > 0


def test_the_program_that_prepares_a_corpus(run_program):
    assert [document.text for document in run_program(CORPORA)["corpus"]] == [
        "...",
        "a bare string",
    ]


def test_the_program_that_combines_edits(run_program):
    prism.Edit.scale(prism.load("runs/wiki"), [3], 0).save("quiet.json")
    names = run_program(EDITS)
    assert names["lm"].edits == ()
    assert [sorted(edit.prototypes) for edit in names["edited"].edits] == [[3, 7]]


def test_the_program_that_reads_the_lists_with_plain_faiss(run_program):
    import torch

    states = prism.load("RUN").model.states(torch.tensor([[0, 5, 7]]))[0].detach().numpy()
    names = run_program(FORMATS, states=states)
    assert names["nearest"].shape == (3, 10)
    assert names["index"].ntotal > 0


def test_the_program_that_asks_a_model_tuned_elsewhere(run_program, tuned_elsewhere):
    Path("runs/mine").unlink()
    Path("runs/mine").symlink_to(tuned_elsewhere / "run")
    names = run_program(TUNED, questions=["The fox?", "The owl?"])
    assert names["found"].gain is not None
    assert names["scores"].shape == (2, len(names["attributor"].record_ids()))


def test_every_command_line_that_a_manual_showed_is_still_understood(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for line in (RECORDED / "manual.txt").read_text().splitlines():
        _, name, *words = shlex.split(line)
        for before, word in zip(["", *words], words, strict=False):
            if before == "--edit":
                Path(word).touch()
            elif not before and not word.startswith("-"):
                Path(word).mkdir(parents=True, exist_ok=True)
        app = parser(command_named(name))
        assert app.parse_args(words)[0] is app.default_command, line


def test_a_question_is_made_by_its_constructor_and_keeps_its_id(nile_run):
    from attribution import Attributor, Question

    question = Question("The Nile flows", " north", id="nile")
    assert (question.prompt, question.completion) == ("The Nile flows", " north")
    [found] = Attributor.open(nile_run).attribute_many([question])
    assert (found.id, found.completion) == ("nile", " north")
