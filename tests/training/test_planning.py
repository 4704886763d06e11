"""A job that cannot fit is refused at once, in one message."""

import pytest
import torch

from tests import world
from tests.promises.examples import EXAMPLES

STORED = EXAMPLES / "0.1.0"


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        *(([f"{key}=1B"], key) for key in ("head.prototypes", "model.context", "model.width")),
        *(([f"{key}=1B"], key) for key in ("model.layers", "optimizer.batch_rows")),
        (["head.prototypes=16M", "model.width=65536"], "the model needs about"),
        (["model.context=16M", "model.width=1024"], "training needs about"),
    ],
)
def test_training_that_cannot_fit_is_refused(settings, named, prism_command, tmp_path):
    flags = [f"--set={setting}" for setting in settings]
    outcome = prism_command(
        "train", "tiny", "--data", STORED / "corpus", "--out", tmp_path / "run", *flags
    )
    assert named in outcome.error
    assert not (tmp_path / "run").exists()


def test_a_bank_that_cannot_be_fitted_is_refused(prism_command, tmp_path, monkeypatch):
    import psutil

    for name in ("virtual_memory", "swap_memory"):
        small = getattr(psutil, name)()._replace(total=10**9)
        monkeypatch.setattr(psutil, name, lambda small=small: small)
    flags = ["--data", STORED / "corpus", "--out", tmp_path / "run", "--prototypes"]
    assert "head.prototypes" in prism_command("convert", STORED / "dense", *flags, "1B").error
    assert "bank needs about" in prism_command("convert", STORED / "dense", *flags, "16M").error


def test_running_out_of_memory_later_is_one_message(prism_command, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "training.loop.trainer.Trainer.take_step",
        lambda trainer: torch.empty(2**60, dtype=torch.uint8),
    )
    flags = ["--data", STORED / "corpus", "--out", tmp_path / "run", *world.small_flags()]
    outcome = prism_command("train", "tiny", *flags)
    assert outcome.status == 1
    assert outcome.err.splitlines()[-1].startswith("error: out of memory")
