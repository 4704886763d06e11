"""Training a memory, and adding to one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import prism
from attribution import Attributor, verify
from prism.compute.runtime import Runtime
from prism.data.chat import Chat
from prism.memory import search
from prism.memory.ledger import unpacked
from prism.run import Run
from tests import chat_world, memory_world, world
from tests.memory_world import SETTINGS, learned
from training import forget, train
from training.checkpoints import saved_checkpoints
from training.config.schema import Config
from training.loop.run_folder import data_order
from training.memory.prototypes import Text
from training.memory.writer import Rows, Step, Writer

DYING = Path(__file__).with_name("dying_writer.py")
MORE = [{"id": "new", "messages": chat_world.turns("Who is Bix?", "Bix is a newt.")}]


def test_a_step_moves_each_row_by_its_own_clipped_gradient_and_decays_it(run, plain):
    manifest = Run(run).manifest()
    config = Config.model_validate(manifest["config"])
    text = Text.of(data_order(Run(run), manifest))
    writer = Writer.start(prism.load(run).model, text, config, Runtime(torch.device("cpu")))
    # A conversation and a longer plain text share a micro-batch.
    numbers = np.array([0, 17])
    writer.take(Step(numbers, 1.0))
    values = (writer.progress.sums / writer.progress.usage[:, None]).double()
    before = unpacked(writer.rows.rows, writer.rows.scales, 32)
    # So that it clips the answers' tokens, and not the prompt's.
    usual = writer.model.memory.usual_gradient = 0.05 * plain.usual_gradient.float()
    writer.take(Step(numbers, 0.5))
    after = unpacked(writer.rows.rows, writer.rows.scales, 32)
    for number in numbers:
        batch = text.sequences.read(np.array([number]))
        tokens, positions = batch.inputs[0].tolist(), batch.positions[0]
        mix = (plain.codes(tokens) @ values).requires_grad_()
        logs = plain.logits(tokens, mix).log_softmax(-1)[np.arange(len(tokens)), batch.targets[0]]
        loss = -logs[torch.from_numpy(text.sequences.corpus.in_answers(positions))].sum()
        [gradients] = torch.autograd.grad(loss, mix)
        clipped = gradients / gradients.norm(dim=1, keepdim=True).clamp(min=usual)
        expected = before[positions] - 0.5 * (14 * clipped + 0.6 * before[positions])
        half_a_level = expected.abs().amax(1, keepdim=True) / 14
        assert ((after[positions] - expected).abs() <= 1.1 * half_a_level + 1e-3).all()
        assert gradients.norm(dim=1).max() > usual
    running = writer.progress.sums / writer.progress.usage[:, None]
    torch.testing.assert_close(
        running, writer.finish().values(np.arange(len(running)), 32), atol=1e-4, rtol=1e-4
    )


def test_each_prototype_is_the_key_of_a_token_and_each_entry_has_that_tokens_code(run, plain):
    [exposure] = Run(run).exposures()
    batch = exposure.sequences.read(np.arange(len(exposure.sequences)))
    rows = Rows.of(Attributor.open(run).index.ledger, 6)
    keys = []
    for inputs, positions, counted in zip(
        batch.inputs, batch.positions, batch.counted, strict=True
    ):
        tokens = inputs[counted].tolist()
        keys.append(plain.token_keys(tokens))
        own = rows[positions[counted]]
        stored = torch.zeros(len(tokens), len(plain.keys)).scatter_add_(
            1, own.ids.long(), own.weights.float()
        )
        torch.testing.assert_close(stored, plain.codes(tokens).float(), atol=5e-3, rtol=0)
    assert torch.cdist(plain.keys, torch.cat(keys)).amin(1).max() < 0.01
    # Records that begin alike share those prototypes.
    assert torch.pdist(plain.keys).min() > 0


def test_a_larger_text_gives_a_prototype_for_about_one_token_in_three_and_searches_by_faiss(
    folder, tmp_path, monkeypatch
):
    monkeypatch.setattr("training.memory.prototypes._FEWEST_TOKENS", 10)
    monkeypatch.setattr(search, "MOST_COMPARED", 100)
    changes = SETTINGS | {"epochs": 1, "model.context": 24, "memory.tokens_per_prototype": 3}
    result = train(
        folder / "source", world.stories(40), tmp_path / "run", changes=changes, memory=True
    )
    assert 0.15 < result["prototypes"] / result["tokens"] < 0.4
    found = Attributor.open(tmp_path / "run").attribute("The fox", " walked to the river.", top=999)
    assert sum(one.nats for one in found.sources + found.opposing) == pytest.approx(
        found.gain - found.unexplained, abs=1e-4
    )


def test_two_ranks_that_are_killed_and_resumed_give_the_bytes_of_one_process(
    launch, folder, tmp_path
):
    # Steps of two micro-batches, so that both ranks work.
    data = chat_world.write_records(tmp_path / "data.jsonl", world.stories(40))
    changes = SETTINGS | {"hardware.micro_batch_rows": 1, "checkpoint.every_steps": 7}
    flags = [folder / "source", "--memory", "--data", data, "--out", tmp_path / "run"]
    flags += [f"--set={key}={value}" for key, value in changes.items()]
    killed = launch(DYING, *flags)
    output, _ = killed.communicate(timeout=300)
    assert killed.returncode != 0
    assert [one.name for one in saved_checkpoints(tmp_path / "run/checkpoints")] == [
        "step-000000021"
    ], output
    shutil.copytree(tmp_path / "run", tmp_path / "on-one")
    resumed = launch("scripts/train.py", *flags)
    output, _ = resumed.communicate(timeout=300)
    assert resumed.returncode == 0, output
    assert "Resuming after step 21" in output and "2 rank(s)" in output
    for name in ("on-one", "unbroken"):
        train(folder / "source", data, tmp_path / name, changes=changes, memory=True)
    assert (
        learned(tmp_path / "run") == learned(tmp_path / "unbroken") == learned(tmp_path / "on-one")
    )
    assert not (tmp_path / "run/checkpoints").exists()


def test_a_run_with_a_head_takes_a_memory_in_its_place(facts_run, tmp_path):
    train(facts_run, world.stories(4, 9), tmp_path / "run", changes=SETTINGS, memory=True)
    found = Attributor.open(tmp_path / "run").attribute("The fox", " hid", top=99)
    assert {one.document for one in found.sources + found.opposing} <= {
        f"story-9-{n}" for n in range(4)
    }
    base = np.log([t.probability for t in prism.load(facts_run).explain("The fox", " hid").tokens])
    ours = np.log([token.probability for token in found.tokens])
    assert found.gain == pytest.approx(ours.sum() - base.sum(), abs=1e-2)


def test_adding_keeps_the_rows_that_it_does_not_refit_and_the_sum_still_holds(
    folder, run, plain, tmp_path
):
    before = learned(run)
    result = train(run, MORE, tmp_path / "more", memory=True)
    assert learned(run) == before
    added = memory_world.Plain(folder / "source", tmp_path / "more")
    torch.testing.assert_close(added.values, added.summed(), atol=1e-6, rtol=2**-8)
    corpus = Run(tmp_path / "more").corpus()
    assert [corpus.record(n) for n in range(len(corpus))] == memory_world.records() + MORE
    spans = [slice(*corpus.document_span(n)) for n in range(len(corpus) - 1)]
    changed = sum((plain.ledger["rows"][one] != added.ledger["rows"][one]).any() for one in spans)
    assert 0 < changed <= result["refitted_sequences"] < len(spans)
    assert set(plain.ledger["names"]) < set(added.ledger["names"])
    assert added.ledger["scales"][corpus.document_span(len(corpus) - 1)[0] :].any()
    assert verify(tmp_path / "more")["passed"]
    # A correction is forgetting and adding, in either order.
    forget(tmp_path / "more", tmp_path / "back", where="id=new", exact=True)
    assert learned(tmp_path / "back") == before


def test_earlier_conversations_are_not_written_again_by_a_template_that_may_have_the_date(
    tmp_path, monkeypatch
):
    chat_world.save_model(tmp_path / "source")
    train(
        tmp_path / "source", chat_world.records(), tmp_path / "run", changes=SETTINGS, memory=True
    )
    render = Chat.render

    def only_new(chat, conversation, *arguments, **settings):
        assert "Capital" not in json.dumps(conversation)
        return render(chat, conversation, *arguments, **settings)

    monkeypatch.setattr(Chat, "render", only_new)
    train(tmp_path / "run", MORE, tmp_path / "more", memory=True)
    old, new = (Run(tmp_path / name).corpus() for name in ("run", "more"))
    positions = np.arange(old.token_count)
    assert (old.tokens(positions) == new.tokens(positions)).all()
    assert (old.in_answers(positions) == new.in_answers(positions)).all()
    assert (old.character_spans(3) == new.character_spans(3)).all()


@pytest.mark.parametrize(
    ("start", "flags", "message"),
    [
        ("source", "--memory --lora 4", "lora.rank does not apply to a memory"),
        ("source", "--memory --tokens 1k", "tokens does not apply"),
        ("source", "--memory --weights 1", "weights does not apply"),
        ("source", "--memory --epochs 1.5", "whole number"),
        ("source", "--memory --set model.context=97", "reads 96 tokens"),
        ("source", "--memory --dry-run", "a memory trains none"),
        ("run", "--memory --set memory.active=3", "cannot change when records are added"),
        ("run", "", "with --memory"),
        ("run/model", "--memory", "a PRISM model already"),
    ],
)
def test_what_a_memory_would_ignore_is_refused(
    prism_command, folder, tmp_path, start, flags, message
):
    data = ["--data", folder / "records.jsonl", "--out", tmp_path / "new"]
    assert message in prism_command("train", folder / start, *data, *flags.split()).error
    assert not (tmp_path / "new").exists()


def test_a_finished_run_is_recognised_and_no_other_takes_its_folder(folder, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    data = folder / "records.jsonl"
    again = train(folder / "source", data, copy, changes=SETTINGS, memory=True)
    assert again == Run(run).manifest()["result"]
    for source, changes in ((folder / "source", {}), (run, {}), (copy, {})):
        with pytest.raises(prism.PrismError, match=r"Choose a|choose another"):
            train(source, data, copy, changes=changes, memory=True)
    assert learned(copy) == learned(run)


def test_a_damaged_ledger_is_named_on_opening_and_by_verify(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    path = copy / "ledger/rows.npy"
    path.write_bytes(path.read_bytes()[:-1] + b"\xff")
    with pytest.raises(prism.PrismError, match=r"rows\.npy is missing or damaged"):
        Attributor.open(copy)
    assert [one["file"] for one in verify(copy)["damaged"]] == [str(path)]
