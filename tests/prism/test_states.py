"""Passes over sequences of different lengths."""

import numpy as np
import torch

from prism.compute import states
from prism.compute.runtime import Runtime, by_length

CPU, GPU = torch.device("cpu"), torch.device("cuda")


def test_a_gpu_gets_few_shapes_with_little_padding():
    draw = np.random.default_rng(0)
    groups = [draw.lognormal(5, 0.7, 700).clip(2, 1000).astype(int) for _ in range(100)]
    given = [(len(some), int(one[some].max())) for one in groups for some in by_length(one, GPU)]
    padded = [states.batch_shape(*shape, 1000, GPU) for shape in given]
    assert len(set(padded)) < len(set(given)) / 5
    assert (np.array(padded) >= given).all() and max(length for _, length in padded) == 1000
    assert np.prod(padded, 1).sum() < 1.25 * np.prod(given, 1).sum()


def test_padding_changes_no_state_or_position(monkeypatch):
    draw, shape = np.random.default_rng(0), states.batch_shape
    sequences = [draw.integers(1, 50, draw.integers(2, 60)) for _ in range(37)]
    monkeypatch.setattr(states, "batch_shape", lambda *sizes: shape(*sizes[:3], GPU))
    passing = states.pass_over_tokens(lambda ids: ids.cumsum(1)[..., None], sequences, Runtime(CPU))
    found = states.in_order(passing)
    assert found.states_TD[:, 0].tolist() == [n for one in sequences for n in one[:-1].cumsum()]
    assert found.targets_T.tolist() == [n for one in sequences for n in one[1:]]
    assert found.positions_T.tolist() == list(range(len(found.targets_T)))
