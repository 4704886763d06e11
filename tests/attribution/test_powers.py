"""Choosing a score's power for LDS, on outcomes that are made to be sums of known effects."""

import numpy as np
import pytest

from attribution.validation.lds import POWERS, chosen_apart, lds, powered

DRAW = np.random.default_rng(0)
SUBSETS_HR = DRAW.random((40, 60)) < 0.5
EFFECTS_QR = DRAW.normal(size=(12, 60))
OUTCOMES_HQ = SUBSETS_HR @ EFFECTS_QR.T


def test_the_cube_root_of_the_true_effects_is_cubed():
    roots_QR = np.cbrt(EFFECTS_QR)
    candidates = [powered(roots_QR, power) for power in POWERS]
    best_QR, picks = chosen_apart(candidates, SUBSETS_HR, OUTCOMES_HQ)
    assert [POWERS[pick] for pick in picks] == [3, 3]
    assert best_QR == pytest.approx(EFFECTS_QR)
    assert lds(roots_QR, SUBSETS_HR, OUTCOMES_HQ) < 0.95


def test_no_query_has_a_say_in_its_own_choice():
    signs_Q1 = np.resize([1, -1], (12, 1))
    right_on_one_half = [signs_Q1 * EFFECTS_QR, -signs_Q1 * EFFECTS_QR]
    best_QR, _ = chosen_apart(right_on_one_half, SUBSETS_HR, OUTCOMES_HQ)
    assert lds(best_QR, SUBSETS_HR, OUTCOMES_HQ) == pytest.approx(-1)
