"""The real `deepspeed` launcher, on two CPU ranks."""

import json
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from prism.run import Run
from prism.storage.files import PARTIAL
from tests import world
from training import job, train
from training.check import reserved_port
from training.checkpoints import saved_checkpoints
from training.loop.metrics import read_metrics

DYING = Path(__file__).with_name("dying_rank.py")
SAVING = {
    "checkpoint.every_steps": 3,
    "head.dead_after_tokens": 1,
    "head.reseed_every_steps": 2,
    "polish.tokens": 200,
    "polish.batch_tokens": 63,
    "polish.learning_rate": 1e-2,
}


def finish(process):
    output, _ = process.communicate(timeout=300)
    return process.returncode, output


def test_every_zero_stage_resuming_and_export_match_one_process(prism_command, tmp_path):
    result = prism_command("check", "--out", tmp_path, "--keep", "--json").json
    assert result["passed"]
    assert result["ranks"] == 2
    measured = {check["name"]: check["measured"] for check in result["checks"]}
    assert measured["ZeRO-3, the share of parameters that a rank holds"] < 0.51
    # So gradients are reduced in several buckets, and the tied embedding fits in none.
    assert measured["ZeRO-1 to 3, the share of the embedding that a bucket holds"] < 0.25
    assert measured["ZeRO-0 to 3 in bf16, buffers that were rounded"] == 0
    assert measured["FAISS on the GPU against the CPU, neighbours missed"] is None
    assert measured["Polished after ZeRO-3 against one process, KL"] is not None

    [folder] = tmp_path.iterdir()
    for name in ("zero0", "zero1", "zero2", "zero3", "offload", "resumed", "resumed-alone"):
        assert world.largest_difference(folder / name, folder / "alone") < 1e-5
    assert read_metrics(folder / "polished/metrics.jsonl")[-1]["polished"]
    lines = (folder / "zero3" / "metrics.jsonl").read_text().splitlines()
    assert sum(json.loads(line).get("reseeded", 0) for line in lines) > 0


def test_the_check_fails_when_the_gpu_that_it_was_asked_for_is_missing(prism_command):
    assert "sees no GPU" in prism_command("check", "--gpu").error


def test_a_run_killed_in_a_step_a_save_and_polishing_resumes_to_the_unbroken_weights(
    launch, small_corpus, tmp_path, monkeypatch
):
    run = tmp_path / "run"
    flags = ["tiny", "--data", small_corpus, "--out", run, "--zero=3", *world.small_flags(SAVING)]

    def saved():
        return [int(path.name[5:]) for path in saved_checkpoints(run / "checkpoints")]

    # Only one rank is killed each time, so the job ends only if the other is taken down with it.
    status, output = finish(launch(DYING, "step:5", *flags))
    assert status != 0
    assert saved() == [3], output
    assert len(list(run.glob("checkpoints/*/*.safetensors"))) > 4
    status, output = finish(launch(DYING, "save:9", *flags))
    assert status != 0
    assert saved() == [3, 6], output
    assert list(run.glob(f"checkpoints/*{PARTIAL}/*"))

    shutil.copytree(run, tmp_path / "on-one")
    status, output = finish(launch(DYING, "stop:10", *flags))
    assert saved() == [9, 10], output
    status, output = finish(launch(DYING, "polish:", *flags))
    assert status != 0
    assert "Resuming after step 10" in output
    assert "optimizers held: [0, 0]" in output
    shutil.copytree(run, tmp_path / "trained")
    status, output = finish(launch("scripts/train.py", *flags))
    assert status == 0, output
    assert "Resuming after step 12" in output

    config = world.small_config(SAVING)
    shutil.copytree(tmp_path / "trained", tmp_path / "polished-on-one")
    train(config, small_corpus, tmp_path / "polished-on-one")
    with monkeypatch.context() as patch:
        # Adam magnifies rounding, so training and polishing are each compared from the same start.
        patch.setattr(job, "polish_trained", lambda *arguments: False)
        for name in ("trained", "on-one", "unbroken"):
            train(config, small_corpus, tmp_path / name)
    assert world.largest_difference(tmp_path / "trained", tmp_path / "unbroken") < 1e-5
    assert world.largest_difference(tmp_path / "on-one", tmp_path / "unbroken") < 1e-5
    assert world.largest_difference(run, tmp_path / "polished-on-one") < 1e-4
    before, after = (world.weights(one) for one in (tmp_path / "trained", run))
    assert (before["head.prototypes"] - after["head.prototypes"]).abs().max() > 1e-3
    assert all(before[name].equal(after[name]) for name in before if "head." not in name)
    [ours], [theirs] = (Run(path).exposures() for path in (run, tmp_path / "unbroken"))
    assert (ours.times == theirs.times).all()

    without_deepspeed = (
        "import sys; sys.modules.update(deepspeed=None, faiss=None, datasets=None); import prism; "
        f"print(len(prism.load({str(run)!r}).explain('The fox', ' ran').tokens))"
    )
    assert int(subprocess.check_output([sys.executable, "-c", without_deepspeed])) > 0


def test_muon_on_two_ranks_resumes_bit_for_bit_after_a_kill(launch, small_corpus, tmp_path):
    flags = ["tiny", "--data", small_corpus, *world.small_flags(SAVING | {"optimizer.muon": True})]
    assert finish(launch(DYING, "step:8", *flags, "--out", tmp_path / "killed"))[0] != 0
    for name, said in (("killed", "Resuming after step 6"), ("unbroken", "2 rank(s), ZeRO-1")):
        status, output = finish(launch("scripts/train.py", *flags, "--out", tmp_path / name))
        assert status == 0 and said in output, output
    assert world.largest_difference(tmp_path / "killed", tmp_path / "unbroken") == 0


def test_a_model_with_no_residual_pretrains_under_zero_as_in_one_process(
    launch, small_corpus, tmp_path
):
    changes, run, alone = SAVING | {"head.residual": False}, tmp_path / "run", tmp_path / "alone"
    flags = ["tiny", "--data", small_corpus, "--out", run, "--zero=3", *world.small_flags(changes)]
    status, output = finish(launch("scripts/train.py", *flags))
    assert status == 0, output
    expected = train(world.small_config(changes), small_corpus, alone)
    found = Run(run).manifest()["result"]
    assert found["loss"] == found["prototype_loss"] == pytest.approx(expected["loss"], abs=1e-4)
    assert world.largest_difference(run, alone) < 2e-3


def test_accelerate_launch_is_refused(small_corpus, tmp_path):
    launcher = [Path(sys.executable).with_name("accelerate"), "launch", "--num_processes=1"]
    command = [*launcher, "scripts/train.py", "tiny", "--data", small_corpus]
    finished = subprocess.run(
        [*command, "--out", tmp_path / "run"], cwd=world.ROOT, capture_output=True, text=True
    )
    assert finished.returncode != 0
    assert "accelerate launch cannot start training" in finished.stderr
    assert not (tmp_path / "run").exists()


def test_a_network_interface_that_gloo_cannot_use_gets_one_message(
    launch, small_corpus, tmp_path, monkeypatch
):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    status, output = finish(
        launch("scripts/train.py", "tiny", "--data", small_corpus, "--out", tmp_path, ranks=1)
    )
    assert status == 2
    assert "Set GLOO_SOCKET_IFNAME" in output
    assert "Traceback" not in output


def test_a_port_that_is_taken_gets_one_message(launch, small_corpus, tmp_path):
    flags = ["tiny", "--data", small_corpus, "--out", tmp_path]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        process = launch("scripts/train.py", *flags, ranks=1, port=taken.getsockname()[1])
        status, output = finish(process)
    assert status == 2
    assert "free --master_port" in output
    assert "Traceback" not in output


def test_ranks_on_one_machine_share_its_cores(launch, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    (tmp_path / "threads.py").write_text(
        "import torch; from prism.compute.runtime import Runtime\n"
        "torch.set_num_threads(6); Runtime.start('fp32', all_ranks=True)\n"
        "print(f'<{torch.get_num_threads()}>')"
    )
    assert finish(launch(tmp_path / "threads.py"))[1].count("<3>") == 2


def test_a_reserved_port_is_given_to_no_one_else_yet_a_rank_can_listen_on_it():
    with ExitStack() as held:
        ports = [held.enter_context(reserved_port()) for _ in range(200)]
        assert len(set(ports)) == len(ports)
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", ports[0]))
        with socket.create_server(("127.0.0.1", ports[0])):
            socket.create_connection(("127.0.0.1", ports[0]), timeout=5).close()
    with socket.socket() as other:
        other.bind(("127.0.0.1", ports[1]))
