"""Training in one process. test_launcher.py has the same under DeepSpeed."""

import errno
import json
import os
import shutil
import signal
import threading

import numpy as np
import pytest
import torch

import prism
from prism.compute import runtime
from prism.compute.runtime import Runtime
from prism.data.corpus import Corpus
from prism.data.sequences import Sequences
from prism.errors import Interrupted, JobFailed, PrismError
from prism.run import Run
from tests import world
from training import checkpoints, train
from training.checkpoints import saved_checkpoints
from training.job import train_on
from training.loop.engine import Engine
from training.loop.metrics import read_metrics
from training.loop.trainer import Trainer

RESEEDING = {"head.dead_after_tokens": 1, "head.reseed_every_steps": 3, "head.prototypes": 255}


def train_until(step, config, data, out, act=None):
    def watch(trainer):
        if trainer.step == step and act:
            act(trainer)
        return trainer.step == step and not act

    return train_on(Runtime(torch.device("cpu")), config, data, Run(out), should_stop=watch)


def steps_saved(run):
    return [int(path.name[5:]) for path in saved_checkpoints(run / "checkpoints")]


@pytest.fixture(scope="module")
def unbroken(shared, small_corpus):
    return shared("unbroken", lambda out: train(world.small_config(), small_corpus, out))


@pytest.mark.parametrize(("form", "stride"), [("margin", 1), ("paper", 1), ("margin", 3)])
def test_accumulation_changes_nothing_that_is_learned(small_corpus, tmp_path, form, stride):
    changes = RESEEDING | {"head.form": form, "head.stride": stride, "head.diversity_weight": 0.3}
    for rows in (6, 4, 1):
        config = world.small_config(changes | {"hardware.micro_batch_rows": rows})
        train(config, small_corpus, tmp_path / str(rows))
    whole = world.weights(tmp_path / "6")
    for rows in "41":
        gaps = {name: (w - whole[name]).abs() for name, w in world.weights(tmp_path / rows).items()}
        # On some processors, rounding settles a near tie the other way for a prototype or two.
        by_prototype = gaps.pop("head.prototypes").amax(1)
        assert (by_prototype >= 1e-5).sum() <= 2
        assert by_prototype.max() < 1e-4
        assert max(gap.max() for gap in gaps.values()) < 1e-5
    assert sum(line.get("reseeded", 0) for line in read_metrics(tmp_path / "6/metrics.jsonl")) > 0


def test_another_seed_gives_another_model(unbroken, small_corpus, tmp_path):
    train(world.small_config({"seed": world.SEED + 1}), small_corpus, tmp_path)
    assert world.largest_difference(tmp_path, unbroken) > 1e-2


def test_the_dense_twin_differs_only_by_what_the_head_does(small_corpus, tmp_path):
    idle = {f"head.{term}_weight": 0 for term in ("r1", "r2", "residual")}
    train(world.small_config(idle), small_corpus, tmp_path / "idle")
    train(world.small_config({"model.dense": True}), small_corpus, tmp_path / "dense")
    dense, with_head = world.weights(tmp_path / "dense"), world.weights(tmp_path / "idle")
    assert not any(name.startswith("head.") for name in dense)
    assert max((dense[name] - with_head[name]).abs().max() for name in dense) < 1e-6


def test_activation_checkpointing_changes_nothing(unbroken, small_corpus, tmp_path):
    train(world.small_config({"hardware.activation_checkpointing": True}), small_corpus, tmp_path)
    assert world.largest_difference(tmp_path, unbroken) < 1e-6


def test_the_reported_loss_is_the_saved_models_on_held_out_text(small_corpus, tmp_path):
    result = train(world.small_config({"log.evaluation_tokens": "1M"}), small_corpus, tmp_path)
    corpus, model = Corpus(small_corpus), prism.load(tmp_path).model
    tokens = torch.from_numpy(corpus.tokens(np.arange(corpus.train_tokens - 1, corpus.token_count)))
    total = sum(
        torch.nn.functional.cross_entropy(model(x[None]).logits[0], y, reduction="sum")
        for x, y in zip(tokens[:-1].split(16), tokens[1:].split(16), strict=True)
    )
    assert result["loss"] == pytest.approx(total.item() / (len(tokens) - 1), abs=1e-5)


@pytest.mark.parametrize("tokens", [300, 9000])
def test_the_record_counts_what_the_model_was_fed(small_corpus, tmp_path, monkeypatch, tokens):
    corpus = Corpus(small_corpus)
    fed, read, learn, last = np.zeros(corpus.token_count, int), Trainer._read, Engine.learn, []
    monkeypatch.setattr(Trainer, "_read", lambda *given: last.append(read(*given)) or last[-1])

    def counting(*given, **named):
        np.add.at(fed, last[-1].positions[last[-1].counted], 1)
        learn(*given, **named)

    monkeypatch.setattr(Engine, "learn", counting)
    result = train(world.small_config({"tokens": tokens}), small_corpus, tmp_path)
    [exposure] = Run(tmp_path).exposures()
    assert (exposure.times_at(np.arange(len(fed))) == fed).all()
    assert result["tokens"] == fed.sum()
    assert not fed[corpus.train_tokens :].any()


@pytest.mark.parametrize(
    "changes", [RESEEDING, {"model.dropout": 0.1}, {"hardware.precision": "bf16"}]
)
def test_a_stopped_run_resumes_to_the_same_weights_and_metrics(small_corpus, tmp_path, changes):
    config = world.small_config(changes)
    train(config, small_corpus, tmp_path / "whole")
    with pytest.raises(Interrupted):
        train_until(5, config, small_corpus, tmp_path / "broken")
    train(config, small_corpus, tmp_path / "broken")
    assert world.largest_difference(tmp_path / "whole", tmp_path / "broken") == 0
    whole, broken = (
        [
            line | {"tokens_per_second": 0}
            for line in read_metrics(tmp_path / name / "metrics.jsonl")
        ]
        for name in ("whole", "broken")
    )
    assert whole == broken


def test_sigterm_saves_the_step_that_is_running(small_corpus, tmp_path):
    def terminate(trainer):
        os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(Interrupted, match="same command resumes"):
        train_until(4, world.small_config(), small_corpus, tmp_path, terminate)
    assert steps_saved(tmp_path) == [5]


def test_only_the_newest_checkpoints_are_kept(small_corpus, tmp_path):
    config = world.small_config({"checkpoint.every_steps": 2, "checkpoint.keep": 3})
    with pytest.raises(Interrupted):
        train_until(10, config, small_corpus, tmp_path)
    assert steps_saved(tmp_path) == [6, 8, 10]


def test_a_loss_that_is_not_finite_stops_with_the_last_good_checkpoint(
    unbroken, small_corpus, tmp_path
):
    def spoil(trainer):
        trainer.model.lm_head.weight.data[0, 0] = torch.nan

    config = world.small_config({"checkpoint.every_steps": 3, "checkpoint.keep": 1})
    for step in (4, 6):
        with pytest.raises(JobFailed, match="not finite"):
            train_until(step, config, small_corpus, tmp_path, spoil)
        assert steps_saved(tmp_path) == [3]
    train(config, small_corpus, tmp_path)
    assert world.largest_difference(tmp_path, unbroken) == 0


def test_a_full_disk_stops_with_the_last_good_checkpoint(
    unbroken, small_corpus, tmp_path, monkeypatch
):
    def write_half(tensors, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device", str(path))

    config = world.small_config({"checkpoint.every_steps": 3, "checkpoint.keep": 1})
    with monkeypatch.context() as patch, pytest.raises(JobFailed, match="No space left"):
        train_until(
            4,
            config,
            small_corpus,
            tmp_path,
            lambda _: patch.setattr(checkpoints, "save_file", write_half),
        )
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000000003"]
    train(config, small_corpus, tmp_path)
    assert world.largest_difference(tmp_path, unbroken) == 0


def test_a_changed_config_or_corpus_is_refused_and_nothing_is_touched(small_corpus, tmp_path):
    with pytest.raises(Interrupted):
        train_until(2, world.small_config(), small_corpus, tmp_path)
    before = world.snapshot(tmp_path)
    with pytest.raises(PrismError, match=r"optimizer\.learning_rate is 0\.001, not 0\.1"):
        train(world.small_config({"optimizer.learning_rate": 0.1}), small_corpus, tmp_path)
    with pytest.raises(PrismError, match="other `data`"):
        train(world.small_config(), world.stories(30, 5), tmp_path)
    assert world.snapshot(tmp_path) == before


def test_asking_again_for_a_finished_run_changes_nothing(unbroken, small_corpus, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    before = world.snapshot(run)
    assert train(world.small_config(), small_corpus, run) == Run(run).manifest()["result"]
    assert world.snapshot(run) == before


def test_a_child_run_starts_from_its_parent_and_outlives_it(tmp_path):
    config = world.small_config()
    train(config, world.stories(30, 1), tmp_path / "parent")
    still = world.small_config({"optimizer.learning_rate": 1e-9})
    train(still, world.stories(30, 2), tmp_path / "child", parent=tmp_path / "parent")
    name = "backbone.embed_tokens.weight"
    parent, child = (world.weights(tmp_path / run)[name] for run in ("parent", "child"))
    assert torch.allclose(parent, child, atol=1e-6)
    with pytest.raises(PrismError, match=r"model\.width 32, not 64"):
        wider = world.small_config({"model.width": 64})
        train(wider, world.stories(30), tmp_path / "wider", parent=tmp_path / "parent")

    shutil.rmtree(tmp_path / "parent")
    exposures = Run(tmp_path / "child").exposures()
    assert [exposure.run_name for exposure in exposures] == ["parent", "child"]
    assert [exposure.corpus.document(0).id[:7] for exposure in exposures] == ["story-1", "story-2"]


def test_a_long_run_is_drawn_while_it_trains(small_corpus, tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr("training.loop.metrics.Metrics.draw", lambda self: drawn.append(1))
    config = world.small_config({"log.evaluate_every_steps": 4})
    for seconds, pictures in ((1e9, 1), (-1, 4)):
        monkeypatch.setattr("training.loop.metrics._SECONDS_BETWEEN_PICTURES", seconds)
        drawn.clear()
        assert train(config, small_corpus, tmp_path / str(pictures))["steps"] == 12
        assert len(drawn) == pictures


def test_metrics_reach_the_file_the_picture_and_both_trackers(small_corpus, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.undo()
    train(world.small_config({"log.trackers": ["tensorboard", "wandb"]}), small_corpus, tmp_path)
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train_loss")
    expected = [line["train_loss"] for line in lines if "train_loss" in line]
    assert [event.value for event in events] == pytest.approx(expected)
    assert {"loss", "prototype_kl", "baseline_kl", "random_bank_kl"} <= lines[-1].keys()
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    [offline] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"top1_agreement" in offline.read_bytes()


@pytest.mark.parametrize("variable", ["WORLD_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_processes_that_would_each_train_alone_are_refused(tmp_path, monkeypatch, variable):
    monkeypatch.setenv(variable, "4")
    with pytest.raises(PrismError, match="each would work alone"):
        train(world.small_config(), world.stories(20), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_each_step_but_the_first_is_read_beside_the_one_before(small_corpus, tmp_path, monkeypatch):
    read, by_thread = Sequences.read, []

    def watched(sequences, numbers):
        by_thread.append(threading.current_thread() is threading.main_thread())
        return read(sequences, numbers)

    def stop_watching(*given, **named):
        by_thread.append("end")
        return {}

    monkeypatch.setattr(Sequences, "read", watched)
    monkeypatch.setattr("training.job.measure", stop_watching)
    result = train(world.small_config(), small_corpus, tmp_path / "run")
    assert result["steps"] > 3 and by_thread[: by_thread.index("end")].count(True) == 1


def test_a_gpu_that_torch_cannot_use_is_not_passed_over_in_silence(
    monkeypatch, prism_command, facts_run
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for count in (0, 8):
        monkeypatch.setattr(torch.cuda, "device_count", lambda count=count: count)
        runtime._warn_of_idle_gpus.cache_clear()
        said = prism_command("generate", facts_run, "--prompt", "The").err
        assert ("on the CPU, though there are 8 GPU" in said) == bool(count)


def test_a_resumed_run_counts_the_tokens_before_its_checkpoint(unbroken, small_corpus, tmp_path):
    with pytest.raises(Interrupted):
        train_until(5, world.small_config(), small_corpus, tmp_path)
    result = train(world.small_config(), small_corpus, tmp_path)
    assert result["tokens"] == Run(unbroken).manifest()["result"]["tokens"]


def test_a_run_records_the_checksums_of_its_models_settings(unbroken):
    recorded = Run(unbroken).manifest()["checksums"]
    assert {"model/config.json", "model/generation_config.json"} <= recorded.keys()


def test_a_place_that_a_later_job_would_delete_is_refused_before_any_work(unbroken, monkeypatch):
    monkeypatch.setattr("training.job.check_training_fits", None)
    with pytest.raises(PrismError, match="would be lost"):
        train(world.small_config(), "absent", unbroken / "index" / "child")
