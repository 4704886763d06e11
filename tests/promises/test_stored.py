"""What users stored with a release opens in every later one."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import prism
import training
from attribution.index.search import Segment
from attribution.scorers import influence
from attribution.scorers.scores import Scores
from prism.data.corpus import Corpus
from prism.storage.manifests import FORMAT_VERSIONS
from tests.promises.examples import EXAMPLES, readings

MANIFESTS = {
    "corpus": "corpus/corpus.json",
    "run": "run/run.json",
    "checkpoint": "unfinished/checkpoints/step-000000002/checkpoint.json",
    "model": "run/model/config.json",
    "index": "run/index/index.json",
    "edit": "edit.json",
    "labels": "run/labels.json",
    "ledger": "memory/ledger/ledger.json",
    "changes": "based/changes/changes.json",
}
FOLDERS = sorted(EXAMPLES.iterdir())


def version_key(kind):
    return "format_version" if kind == "model" else "version"


def roughly(value):
    if isinstance(value, list):
        return list(map(roughly, value))
    return pytest.approx(value, rel=1e-3, abs=1e-4) if isinstance(value, float) else value


def released_score(self, entries, columns, errors, overlap):
    """`influence` with the constants that it had when the readings were stored."""
    index, columns, errors = self._index, columns[entries.probes], errors[entries.probes]
    weights = index.weights
    scores = Scores.of(entries.segment, entries.positions, columns, errors)
    theirs = entries.segment.corpus.tokens_before(entries.positions, scores.offsets, 12)
    ours = overlap.windows_TW[columns]

    def bags(windows):
        is_token = windows != index.tokenizer.separator
        values = is_token * weights.rarity_V[windows] ** 1.5 * 0.9 ** np.arange(12)[::-1]
        return values / np.linalg.norm(values, axis=1, keepdims=True).clip(min=1e-6)

    equal = ours[:, :, None] == theirs[:, None]
    overlaps = np.einsum("na,nb,nab->n", bags(ours), bags(theirs), equal).clip(max=1)
    errors = np.where(errors < 0, 0.8 * errors, errors)
    bracket = influence.kernel(
        weights.output_V[entries.tokens],
        weights.reach_V[entries.tokens] * np.abs(errors).clip(min=0.5),
        entries.cosines.clip(-1, 1),
        overlaps,
        weights.input_V[theirs[:, -1]] * equal[:, -1, -1],
    )
    return replace(scores, values=errors * entries.errors * bracket)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_the_examples_read_as_they_did_when_they_were_made(folder, tmp_path, monkeypatch):
    if folder.name < "0.3":
        # Their scores are from before a token counted as often as it had a loss.
        monkeypatch.setattr(Segment, "losses", lambda self, at: np.ones(len(at), int))
        monkeypatch.setattr(influence.Influence, "_apart", released_score)
        monkeypatch.setattr(influence, "_FEWEST_SHARED", np.inf)
    found = readings(Path(shutil.copytree(folder, tmp_path / "copy")))
    for key, expected in json.loads((folder / "readings.json").read_text()).items():
        assert found[key] == roughly(expected), key


def test_every_version_of_every_format_has_an_example():
    for kind, newest in FORMAT_VERSIONS.items():
        paths = (folder / MANIFESTS[kind] for folder in FOLDERS)
        stored = (json.loads(path.read_text()) for path in paths if path.exists())
        assert {one[version_key(kind)] for one in stored} == set(range(1, newest + 1)), kind


@pytest.mark.parametrize("kind", FORMAT_VERSIONS)
def test_a_newer_version_is_refused_by_name(kind, tmp_path):
    copy = Path(shutil.copytree(FOLDERS[-1], tmp_path / "copy"))
    path, newer = copy / MANIFESTS[kind], FORMAT_VERSIONS[kind] + 1
    path.write_text(json.dumps(json.loads(path.read_text()) | {version_key(kind): newer}))
    with pytest.raises(prism.PrismError, match=f"{path.name} is in {kind} format {newer}.*Upgrade"):
        readings(copy)


def test_a_stored_run_can_be_trained_further(tmp_path):
    copy = Path(shutil.copytree(FOLDERS[0], tmp_path / "copy"))
    corpus, changes = Corpus(copy / "corpus"), {"tokens": 96, "optimizer.learning_rate": 1e-6}
    result = training.train(copy / "run", corpus.path, tmp_path / "on", changes=changes)
    before = json.loads((copy / "run/run.json").read_text())["result"]
    assert result["steps"] == 1
    assert result["loss"] == pytest.approx(before["loss"], rel=1e-3)
