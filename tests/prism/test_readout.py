"""Each method against the whole table of logits, and against autograd."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from prism.compute import runtime
from prism.edits.editor import Editor
from prism.edits.operations import Gains
from prism.head.bank import Bank
from prism.model.readout import Readout

TOKENS, WIDTH, VOCABULARY = 600, 8, 50


class Case:
    """The edit adds half of prototype 3 to every state."""

    def __init__(self, has_bias, is_edited):
        torch.manual_seed(0)
        self.W = torch.randn(VOCABULARY, WIDTH).double() + 2
        self.z, self.y = torch.randn(TOKENS, WIDTH).double(), torch.randint(VOCABULARY, (TOKENS,))
        self.bias = torch.randn(VOCABULARY).double() * has_bias
        bank = Bank(torch.randn(10, WIDTH).double(), torch.randn(WIDTH).double(), 4)
        editor = Editor(bank, [Gains(boosts={3: 0.5})]) if is_edited else None
        self.readout = Readout(self.W, editor, self.bias if has_bias else None)
        self.edited = self.z + 0.5 * bank.prototypes_KD[3] * is_edited
        self.logits = self.edited @ self.W.T + self.bias


@pytest.fixture(params=[(False, False), (True, False), (True, True)], ids=["plain", "bias", "edit"])
def case(request, monkeypatch):
    monkeypatch.setitem(runtime._CHUNK_ELEMENTS, "cpu", 1)
    return Case(*request.param)


def test_logits_are_the_same_whole_and_in_chunks(case):
    assert_close(case.readout.logits(case.z), case.logits)
    parts = list(case.readout.in_chunks(case.z))
    assert len(parts) > 1
    assert_close(torch.cat([logits for _, logits in parts]), case.logits)
    assert_close(torch.cat([case.z[part] for part, _ in parts]), case.z)


def test_losses_are_cross_entropy_and_gradients_are_autograds(case):
    edited = case.edited.clone().requires_grad_()
    losses = F.cross_entropy(edited @ case.W.T + case.bias, case.y, reduction="none")
    [gradients] = torch.autograd.grad(losses.sum(), edited)
    assert_close(case.readout.losses_and_gradients(case.z, case.y), (losses, gradients))
    assert_close(case.readout.log_probabilities(case.z, case.y), -losses)


def test_backward_is_autograds(case):
    edited, upstream = case.edited.clone().requires_grad_(), torch.randn_like(case.logits)
    [expected] = torch.autograd.grad(edited @ case.W.T, edited, upstream)
    assert_close(case.readout.backward(upstream), expected)


def test_rivals_are_the_likeliest_tokens_other_than_the_target(case):
    own, rivals, theirs = case.readout.rivals(case.z, case.y, 3)
    probabilities = case.logits.softmax(-1)
    for n, target in enumerate(case.y.tolist()):
        others = [t for t in probabilities[n].argsort(descending=True).tolist() if t != target]
        assert set(rivals[n].tolist()) == set(others[:3])
    assert_close(own, probabilities[range(TOKENS), case.y])
    assert_close(theirs, probabilities.gather(1, rivals))


def test_fisher_is_the_hessian_of_the_mean_loss(case):
    def loss(shift):
        return F.cross_entropy((case.edited + shift) @ case.W.T + case.bias, case.y)

    hessian = torch.autograd.functional.hessian(loss, torch.zeros(WIDTH).double())
    assert_close(case.readout.fisher(case.z), hessian)


def test_fisher_in_fp32_ignores_a_large_part_that_all_rows_share():
    case = Case(has_bias=False, is_edited=False)
    shared = torch.zeros(WIDTH).index_fill(0, torch.tensor(0), 1000)
    states = case.z.index_fill(1, torch.tensor(0), 0)
    found = Readout(case.W.float() + shared).fisher(states.float())
    assert_close(found, case.readout.fisher(states).float(), atol=2e-3, rtol=0)


def test_signatures_and_rows_are_what_a_vector_adds_to_the_logits(case):
    vectors, tokens = torch.randn(5, WIDTH).double(), [7, 2]
    added = (case.edited[0] + vectors) @ case.W.T + case.bias - case.logits[0]
    assert_close(case.readout.signatures(vectors), added)
    assert_close(case.readout.signatures(vectors, tokens), added[:, tokens])
    assert_close(vectors @ case.readout.rows(tokens).T, (added - added.mean(-1, True))[:, tokens])


def test_another_basis_gives_the_unedited_probabilities(case):
    origin, basis = torch.randn(WIDTH).double(), torch.randn(WIDTH, WIDTH).double()
    found = case.readout.in_basis(origin, basis.inverse()).logits((case.z - origin) @ basis)
    assert_close(found.log_softmax(-1), (case.z @ case.W.T + case.bias).log_softmax(-1))


def test_part_of_the_vocabulary_has_its_own_logits_plus_the_offsets(case):
    kept = torch.arange(VOCABULARY) % 3 == 0
    offsets = torch.randn(int(kept.sum())).double()
    assert_close(case.readout.only(kept, offsets).logits(case.z), case.logits[:, kept] + offsets)
