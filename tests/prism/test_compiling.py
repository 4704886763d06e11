"""What a GPU needs of the head and the output layer, as far as it can be checked without one."""

import pytest
import torch

from prism.compute.runtime import Runtime
from prism.head import losses
from prism.head.losses import PrototypeHead, StepStatistics
from prism.model import readout
from prism.model.readout import OutputLayer


def step(device, form, wrap=lambda work: work):
    """Two micro-batches, some of them padding. It gives the loss and all the gradients."""
    torch.manual_seed(0)
    head, output = PrototypeHead(16, 300, 4, form, False), OutputLayer(16, 101, False)
    for parameter in head.parameters():
        torch.nn.init.normal_(parameter)
    head, output = head.to(device), output.to(device)
    states = torch.randn(2, 64, 16).to(device).requires_grad_()
    targets = torch.randint(-9, 101, (2, 64)).to(device)
    statistics = StepStatistics(128, 2, Runtime(torch.device(device)))

    @wrap
    def loss(states, targets):
        return sum(head(states, targets >= 0, statistics, True)) + output(states, targets)

    total = sum(map(loss, states, targets))
    total.backward()
    head.close_step(statistics)
    return [total, *(one.grad for one in (states, *head.parameters(), output.weight))]


@pytest.mark.parametrize("form", losses.FORMS)
def test_they_compile_as_one_graph_with_the_same_gradients(form):
    compiled = step("cpu", form, torch.compile(fullgraph=True, backend="aot_eager"))
    torch.testing.assert_close(compiled, step("cpu", form))


def test_they_never_read_a_value_so_never_wait_for_the_device(monkeypatch):
    """A meta tensor has no values, and no autocast."""
    autocast = torch.autocast
    monkeypatch.setattr(torch, "autocast", lambda kind, **settings: autocast("cpu", **settings))
    for module in (losses, readout):
        monkeypatch.setattr(module, "compute_dtype", lambda tensor: torch.bfloat16)
    total, *gradients = step("meta", "margin")
    assert [one.shape for one in gradients] == [(2, 64, 16), (300, 16), (101, 16)]
    with pytest.raises(RuntimeError, match="meta"):
        total.item()
