import logging
import threading

import pytest

from attribution import Attributor, build_index
from prism import terminal
from tests.promises.examples import EXAMPLES, QUESTION


@pytest.fixture
def spoken(monkeypatch):
    """The lines that are logged, and an event that is set at each."""
    lines, event = [], threading.Event()
    handler = logging.Handler()
    handler.emit = lambda record: (lines.append(record.getMessage()), event.set())
    monkeypatch.setattr(terminal.log, "handlers", [handler])
    monkeypatch.setattr(terminal.log, "isEnabledFor", lambda level: True)
    return lines, event


def test_one_long_step_is_not_silent(spoken, monkeypatch):
    lines, event = spoken
    monkeypatch.setattr(terminal, "QUIET_SECONDS", 0.01)
    with terminal.progress("Waiting", 10), terminal.progress("Inside", 10):
        assert event.wait(60)
    assert [line.partition(":")[0] for line in lines] == ["Waiting"]


def test_quick_work_shows_nothing(spoken, monkeypatch):
    monkeypatch.setattr(terminal, "QUIET_SECONDS", 600)
    with terminal.progress("Quick", 2) as report:
        report(1, "half")
    assert spoken[0] == []


def test_every_pass_of_the_model_in_indexing_and_rescoring_reports_progress(tmp_path, monkeypatch):
    import shutil

    from attribution.index import blocks
    from prism import PrismForCausalLM

    run = shutil.copytree(EXAMPLES / "0.1.0", tmp_path / "copy") / "run"
    monkeypatch.setattr(terminal.log, "isEnabledFor", lambda level: True)
    is_shown = []

    def watch(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(
            owner,
            name,
            lambda *given: is_shown.append(terminal._SHOWING.locked()) or original(*given),
        )

    watch(PrismForCausalLM, "states")
    watch(blocks, "fit_geometry")
    build_index(run)
    assert is_shown and all(is_shown)
    for method in ("curvature", "similarity"):
        is_shown.clear()
        Attributor.open(run).attribute(*QUESTION, method=method)
        # The first pass is the query's own, which is short.
        assert is_shown[1:] and all(is_shown[1:])
