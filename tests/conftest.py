import ctypes
import gc
import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

# Test processes run side by side, and must not fight over cores or reach for the network.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
os.environ["CUDA_VISIBLE_DEVICES"] = ""

gc.set_threshold(50_000)

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=40,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

from tests import world  # noqa: E402

LAUNCHERS = {
    "deepspeed": "--num_gpus {ranks} --master_addr 127.0.0.1 --master_port {port}",
    "torchrun": "--nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {port}",
    # Without this first flag it starts one process, with or without a GPU.
    "accelerate": "launch --multi_gpu --num_processes {ranks} --main_process_port {port}",
}


def pytest_collection_modifyitems(items):
    """The longest go first, so that no worker is left with them at the end."""
    items.sort(key=lambda item: item.path.name != "test_launcher.py")
    # Each training run collects garbage, and need not go over what has been imported.
    gc.freeze()


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    """Drawing takes longer than training a toy."""
    monkeypatch.setattr("training.loop.metrics.Metrics.draw", lambda self: None)


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """`shared(name, build)` builds a folder once for all test processes.

    PRISM_TEST_TOYS names a folder in which they are kept from one run of the tests to the next.
    """
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    if kept := os.environ.get("PRISM_TEST_TOYS"):
        root = Path(kept, f"{world.SEED}-{os.environ.get('PRISM_PRECISION', 'auto')}")
        root.mkdir(parents=True, exist_ok=True)

    def get(name, build):
        with FileLock(root / f"{name}.lock"):
            if not (root / f"{name}.done").exists():
                shutil.rmtree(root / name, ignore_errors=True)
                build(root / name)
                (root / f"{name}.done").touch()
        return root / name

    return get


@pytest.fixture(scope="session")
def small_corpus(shared):
    from training import prepare

    return shared("small", lambda out: prepare(world.stories(60), out, vocabulary=301, holdout=0.1))


@pytest.fixture(scope="session")
def facts_run(shared):
    """A trained and indexed run on the planted facts. Tests that change it use `copy_of_run`."""
    return shared("facts", world.build_facts_run)


@pytest.fixture(scope="session")
def no_residual_run(shared, facts_run):
    """The facts run, turned into one with no residual by a little more training."""
    from attribution import build_index
    from training import train

    def build(out):
        changes = {"tokens": 8000, "head.residual": False, "optimizer.learning_rate": 5e-4}
        train(facts_run, facts_run / "corpus", out, changes=changes | {"polish.least_steps": 100})
        build_index(out)

    return shared("no residual", build)


@pytest.fixture
def copy_of_run(facts_run, tmp_path):
    return Path(shutil.copytree(facts_run, tmp_path / "moved run é"))


@pytest.fixture
def ordinary_rights():
    """Files' modes bind this thread, as they bind any account but root's."""
    if os.geteuid() != 0:
        yield
        return
    libc = ctypes.CDLL(None)
    header, held = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, held) == 0
    # Linux's capabilities 1 and 2 are those that override a mode.
    assert libc.capset(header, (ctypes.c_uint32 * 6)(held[0] & ~0b110, *held[1:])) == 0
    yield
    libc.capset(header, held)


@pytest.fixture
def fp32(monkeypatch):
    """For a test that compares a pass over the facts model with exact arithmetic."""
    monkeypatch.setenv("PRISM_PRECISION", "fp32")


@pytest.fixture(scope="session")
def exact_run(shared, facts_run):
    """The facts run, indexed in fp32 whatever it was trained in."""
    from attribution import build_index

    def build(out):
        shutil.copytree(facts_run, out)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PRISM_PRECISION", "fp32")
            build_index(out)

    return shared("exact", build)


@pytest.fixture(scope="session")
def attributor(facts_run):
    from attribution import Attributor

    return Attributor.open(facts_run)


class Outcome:
    def __init__(self, status, out, err):
        self.status, self.out, self.err = status, out, err

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def error(self):
        """The one message of a refused command."""
        assert self.status == 2, self.err
        assert self.out == ""
        assert "Traceback" not in self.err
        [message] = [line for line in self.err.splitlines() if line.startswith("error: ")]
        return message


@pytest.fixture
def prism_command(capfd, monkeypatch):
    """Runs `prism ...` in this process, which saves each call the import of torch."""
    from prism.terminal import log
    from prism_scripts.main import main

    def run(*arguments):
        capfd.readouterr()
        # Or where a line wraps would depend on the length of a temporary path.
        monkeypatch.setenv("COLUMNS", "400")
        monkeypatch.setattr(sys, "argv", ["prism", *map(str, arguments)])
        for name in ("handlers", "level", "propagate"):
            monkeypatch.setattr(log, name, getattr(log, name))
        status = main()
        return Outcome(status, *capfd.readouterr())

    return run


@pytest.fixture(scope="session")
def launch():
    """Starts a script under a real launcher, on two CPU ranks that meet on loopback."""
    from training.check import reserved_port

    started, ports = [], ExitStack()

    def start(script, *arguments, ranks=2, port=None, launcher="deepspeed", cwd=world.ROOT):
        port = port or ports.enter_context(reserved_port())
        flags = LAUNCHERS[launcher].format(ranks=ranks, port=port).split()
        command = [Path(sys.executable).with_name(launcher), *flags, script, *arguments]
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            cwd=cwd,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        world.kill_tree(process)
    ports.close()


@pytest.fixture(scope="session")
def tuned_elsewhere(shared):
    from tests import tuned_world

    return shared("tuned-elsewhere", tuned_world.build)
