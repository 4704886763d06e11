from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from prism.compute import runtime
from prism.compute.runtime import Runtime
from prism.compute.states import States
from prism.head import reference
from prism.head.bank import Bank
from prism.head.losses import LossWeights, StepStatistics, Strided
from prism.model import readout
from prism.model.modeling import PrismForCausalLM
from prism.model.readout import NO_TARGET, OutputLayer, Readout
from tests.world import small_config
from training.bank.held_out import Faithfulness
from training.finetune.backbones import model_config
from training.loop.engine import Objective

ALONE = Runtime(torch.device("cpu"))
WEIGHTS = LossWeights(r1=0.3, r2=0.7, residual=0.5, diversity=0.2)


@pytest.fixture(autouse=True)
def many_chunks(monkeypatch):
    monkeypatch.setitem(runtime._CHUNK_ELEMENTS, "cpu", 2000)


def make(form="margin", architecture="llama"):
    torch.manual_seed(0)
    config = small_config(
        {
            "head.form": form.replace("polished", "margin"),
            "model.architecture": architecture,
            "model.context": 64,
        }
    )
    model = PrismForCausalLM(model_config(config, 101, 0))
    model.head.mean.normal_(std=0.2)
    if form == "polished":
        model.set_bank(replace(model.head.bank(), metric_DD=torch.randn(32, 32)))
    inputs, targets = torch.randint(101, (2, 12, 64))
    targets[3, 40:] = NO_TARGET
    return model, inputs, targets


def gradients(model):
    found = {name: p.grad.clone() for name, p in model.named_parameters()}
    model.zero_grad()
    return found


def tuned(model, inputs, targets, parts=1, seen=None):
    statistics = StepStatistics(int((targets != NO_TARGET).sum()), parts, ALONE, seen)
    total = 0.0
    for batch in zip(inputs.chunk(parts), targets.chunk(parts), strict=True):
        loss, _ = Objective(model, WEIGHTS)(*batch, statistics)
        loss.backward()
        total += loss.item()
    return total, gradients(model)


def plain(model, inputs, targets):
    head, counted = model.head, targets != NO_TARGET
    is_paper = head.log_temperature is not None
    loss = reference.loss(
        z=model.states(inputs)[counted],
        y=targets[counted],
        W=model.lm_head.weight,
        P=head.prototypes,
        mu=head.mean * (not is_paper),
        k=head.active,
        tau=head.log_temperature.exp() if is_paper else None,
        M=head.metric,
        weights=WEIGHTS,
    )
    loss.backward()
    return loss.item(), gradients(model)


@pytest.mark.parametrize("parts", [1, 4])
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
@pytest.mark.parametrize("form", ["margin", "polished", "paper"])
def test_the_tuned_head_gives_the_references_loss_and_gradients(form, architecture, parts):
    model, inputs, targets = make(form, architecture)
    model.double()
    loss, found = tuned(model, inputs, targets, parts)
    expected_loss, expected = plain(model, inputs, targets)
    assert loss == pytest.approx(expected_loss, abs=1e-9)
    assert expected["head.prototypes"].abs().max() > 1e-5
    torch.testing.assert_close(found, expected, atol=1e-7, rtol=1e-5)


@given(st.integers(0, 9), st.sampled_from([2, 3, 100]))
@settings(max_examples=8)
def test_with_a_stride_the_head_is_the_reference_on_those_tokens_alone(step, stride):
    model, inputs, targets = make()
    model.double()
    counted = targets != NO_TARGET
    seen = Strided.at(step, stride, counted.sum(1).numpy())
    loss, found = tuned(model, inputs, targets, 3, seen)

    z, head = model.states(inputs), model.head
    is_seen = counted & (torch.arange(64) % stride == step % min(stride, 64))
    parts = {"P": head.prototypes, "mu": head.mean, "k": head.active, "weights": WEIGHTS}
    expected = F.cross_entropy(model.lm_head(z[counted]), targets[counted])
    expected = expected + reference.head(z=z[is_seen], **parts)[1]
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-9)
    torch.testing.assert_close(found, gradients(model), atol=1e-7, rtol=1e-5)


# Rounding can swap two prototypes that are equally near. Margin weights hardly change, but their
# gradient does.
@pytest.mark.parametrize(("form", "least_cosine"), [("margin", 0.8), ("paper", 0.99)])
def test_bf16_stays_near_the_reference(form, least_cosine):
    model, inputs, targets = make(form)
    expected_loss, expected = plain(model, inputs, targets)
    statistics = StepStatistics(int((targets != NO_TARGET).sum()), 1, ALONE)
    with torch.autocast("cpu", torch.bfloat16):
        loss, _ = Objective(model, WEIGHTS)(inputs, targets, statistics)
    loss.backward()
    assert 0 < abs(loss.item() - expected_loss) < 1e-2
    for name, gradient in gradients(model).items():
        assert F.cosine_similarity(gradient.flatten(), expected[name].flatten(), 0) > least_cosine


def test_no_tensor_of_tokens_by_prototypes_or_vocabulary_is_kept_for_the_backward_pass():
    model, inputs, targets = make()
    shapes = []

    def note(tensor):
        shapes.append(set(tensor.shape))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        Objective(model, WEIGHTS)(inputs, targets, StepStatistics(700, 1, ALONE))
    widths = set().union(*(shape for shape in shapes if inputs.numel() in shape))
    assert 32 in widths
    assert not widths & {63, 101}


@given(st.integers(0, 999), st.integers(1, 600), st.integers(2, 50), st.sampled_from([1, 16]))
def test_chunked_cross_entropy_is_cross_entropy(monkeypatch, seed, tokens, vocabulary, multiple):
    monkeypatch.setitem(readout._ROW_MULTIPLES, "cpu", multiple)
    torch.manual_seed(seed)
    layer = OutputLayer(8, vocabulary, bias=False).double()
    states = (10 * torch.randn(tokens, 8).double()).requires_grad_()
    targets = torch.randint(vocabulary, (tokens,)).masked_fill(torch.rand(tokens) < 0.3, NO_TARGET)
    found, expected = (
        layer(states, targets),
        F.cross_entropy(layer(states), targets, reduction="sum"),
    )
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        torch.autograd.grad(3 * found, [states, layer.weight]),
        torch.autograd.grad(3 * expected, [states, layer.weight]),
    )


@given(st.integers(0, 999), st.integers(1, 8))
def test_margin_weights_are_sparse_non_negative_and_sum_to_one(seed, active):
    torch.manual_seed(seed)
    mixture = Bank(torch.randn(20, 8), torch.randn(8), active).mixture(torch.randn(30, 8))
    assert mixture.weights.shape == (30, active)
    assert (mixture.weights >= 0).all()
    torch.testing.assert_close(mixture.weights.sum(-1), torch.ones(30))


def test_a_state_at_the_mean_gives_finite_weights():
    bank = Bank(torch.randn(20, 8), torch.ones(8), 4)
    assert bank.reconstruct(bank.mixture(torch.ones(1, 8))).isfinite().all()


@pytest.mark.parametrize(("words", "written"), [(30, 30), (300, 300), (300, 40)])
def test_faithfulness_is_what_its_definitions_say(words, written):
    torch.manual_seed(0)
    z, y = torch.randn(700, 8), torch.randint(written, (700,))
    W, mu = torch.randn(words, 8), torch.randn(8)
    P, drawn = torch.randn(2, 40, 8)
    parts = [States(z[:100], y[:100], None), States(z[100:], y[100:], None)]
    faithfulness = Faithfulness(Readout(W), (Bank(P, mu, 4), Bank(drawn, mu, 4)), ALONE)
    for part in parts:
        faithfulness.add(part)
    found = faithfulness.summary()
    found.pop("gap_closed", None)

    def through(bank):
        return mu + reference.mixture_weights(reference.cosine(z - mu, bank), 4, None) @ bank

    full = (z @ W.T).log_softmax(-1)
    expected = {"loss": F.nll_loss(full, y), "evaluated_tokens": 700}
    common = [token for token, _ in Counter(sorted(y.tolist())).most_common(100)]
    is_content = ~torch.isin(full.argmax(-1), torch.tensor(common))
    expected["content_tokens"] = is_content.sum()
    assert is_content.any() == (words > 30)
    for name, state in (
        ("prototype", through(P)),
        ("random_bank", through(drawn)),
        ("baseline", mu + 0 * z),
    ):
        reduced = (state @ W.T).log_softmax(-1)
        expected[f"{name}_loss"] = F.nll_loss(reduced, y)
        expected[f"{name}_kl"] = F.kl_div(reduced, full, log_target=True, reduction="batchmean")
        agrees, prefix = (
            reduced.argmax(-1) == full.argmax(-1),
            f"{name}_".removeprefix("prototype_"),
        )
        expected[f"{prefix}top1_agreement"] = agrees.float().mean()
        if is_content.any():
            expected[f"{prefix}content_agreement"] = agrees[is_content].float().mean()
    assert found == pytest.approx({key: float(value) for key, value in expected.items()}, abs=1e-4)
