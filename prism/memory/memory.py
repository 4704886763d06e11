"""A memory: prototypes with a key and a value, which a frozen backbone reads between its blocks.

One block's output gives each token a key, and the nearest prototypes give it a code. The mix of
their values is added to the output of that block and of a few later ones. No block before the key
reads the memory, so a token's code does not depend on the values.

Shape suffixes: B sequences, L their length, T tokens, D width, E the width of a key, K prototypes,
k the active ones.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, DynamicLayer

from prism.edits.editor import reweigh
from prism.edits.operations import Operation
from prism.errors import PrismError
from prism.head.kernels import weighted_sum
from prism.memory.search import Search

# From a batch's keys to what it reads. Training and attribution give their own.
Reader = Callable[[Tensor], Tensor]


class Code(NamedTuple):
    """Each token's active prototypes, with their weights."""

    ids: Tensor
    weights: Tensor

    def mix(self, values_KD: Tensor) -> Tensor:
        ids_Tk, weights_Tk = (part.flatten(0, -2) for part in self)
        mix_TD = weighted_sum(weights_Tk.to(values_KD.dtype), values_KD, ids_Tk)
        return mix_TD.float().unflatten(0, self.ids.shape[:-1])


class Memory(nn.Module):
    """`blocks` are those that it writes to, and the first of them gives the key.

    `mean` and `whitening` turn that block's states into half of a key. `sizes` has the usual length
    of a state at each block, by which a mix is multiplied there. `usual_gradient` is the
    length of a gradient at the mix, at which training clips one.
    """

    mean: Tensor
    whitening: Tensor
    sizes: Tensor
    usual_gradient: Tensor
    keys: Tensor
    values: Tensor

    def __init__(
        self,
        width: int,
        prototypes: int,
        active: int,
        blocks: list[int],
        key_width: int,
        context_weight: float,
    ) -> None:
        super().__init__()
        self.active = active
        self.blocks = blocks
        self.context_weight = context_weight
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("whitening", torch.zeros(width, key_width // 2))
        self.register_buffer("sizes", torch.zeros(len(blocks)))
        self.register_buffer("usual_gradient", torch.zeros(()))
        self.register_buffer("keys", torch.zeros(prototypes, key_width))
        self.register_buffer("values", torch.zeros(prototypes, width))
        self._search: Search | None = None

    def settings(self) -> dict[str, Any]:
        """For the model's config."""
        return {
            "blocks": self.blocks,
            "key_width": self.keys.shape[1],
            "context_weight": self.context_weight,
        }

    def holding(self, keys_KE: Tensor, values_KD: Tensor, active: int | None = None) -> "Memory":
        """One that makes its keys as this one does, and has these prototypes."""
        other = Memory(len(self.mean), 0, active or self.active, **self.settings())
        for name, tensor in (self._buffers | {"keys": keys_KE, "values": values_KD}).items():
            setattr(other, name, tensor)
        other._search = self._search
        return other

    def token_keys(
        self, states_BLD: Tensor, is_keyed_BL: Tensor, before_B1E: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """A key joins a token's own whitened state to the direction of the sum of those so far.

        The second half tells apart one word in two contexts. The sums are returned too.
        """
        own = F.normalize((states_BLD.float() - self.mean) @ self.whitening.float(), dim=-1)
        own = torch.where(is_keyed_BL[..., None], own, 0)
        sums = own.cumsum(1) if before_B1E is None else before_B1E + own.cumsum(1)
        keys = torch.cat([own, self.context_weight * F.normalize(sums, dim=-1)], -1)
        return F.normalize(keys, dim=-1) * is_keyed_BL[..., None], sums

    def code(self, keys: Tensor, operations: Sequence[Operation] = ()) -> Code:
        """Margin weights, times the best cosine: text that is like no prototype reads little."""
        if self._search is None or not self._search.is_for(self.keys):
            self._search = Search(self.keys)
        cosines_Tn, ids_Tn = self._search.nearest(keys.flatten(0, -2), self.active + 1)
        lead_Tk = cosines_Tn[:, :-1] - cosines_Tn[:, -1:]
        weights_Tk = F.normalize(lead_Tk, p=1, dim=-1) * cosines_Tn[:, :1].clamp(min=0)
        code = _edited(Code(ids_Tn[:, :-1], weights_Tk), operations)
        return Code(*(part.unflatten(0, keys.shape[:-1]) for part in code))

    def reader(self, operations: Sequence[Operation] = ()) -> Reader:
        return lambda keys: self.code(keys, operations).mix(self.values)


def _edited(code: Code, operations: Sequence[Operation]) -> Code:
    """The prototypes that the operations name get a column each, at every token."""
    named = sorted({one for operation in operations for one in operation.touched()})
    if not named:
        return code
    named_G = code.ids.new_tensor(named)
    columns_Tk = torch.searchsorted(named_G, code.ids.contiguous()).clamp(max=len(named) - 1)
    moved_Tk = code.weights * (named_G[columns_Tk] == code.ids)
    weights_TG = moved_Tk.new_zeros(len(moved_Tk), len(named)).scatter_add_(1, columns_Tk, moved_Tk)
    for operation in operations:
        group = torch.searchsorted(named_G, named_G.new_tensor(operation.touched()))
        reweigh(operation, weights_TG, group)
    return Code(
        torch.cat([code.ids, named_G.expand(len(code.ids), -1)], 1),
        torch.cat([code.weights - moved_Tk, weights_TG], 1),
    )


class _Sums(DynamicLayer):
    """The running sums of keys. As a layer of the KV cache, they are reordered and cut with it."""


@dataclass
class _Pass:
    """One call of the backbone. Threads share a model, so the model itself cannot hold this."""

    memory: Memory
    reader: Reader
    is_keyed_BL: Tensor
    before_B1E: Tensor | None
    sums_BLE: Tensor | None = None
    mix_BLD: Tensor | None = None


_PASS: ContextVar[_Pass | None] = ContextVar("pass", default=None)


def blocks_of(backbone: Any) -> nn.ModuleList:
    count = backbone.config.num_hidden_layers
    for module in backbone.modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise PrismError(
        f"a {type(backbone).__name__} has no plain list of blocks, so it cannot hold a memory. "
        "Choose a model such as one of the Llama, Qwen, Gemma or GPT-2 families."
    )


def connect(backbone: Any, blocks: list[int]) -> None:
    """The hooks act only within `run`, so the backbone by itself is still the base model."""
    modules = blocks_of(backbone)
    for turn, number in enumerate(blocks):
        modules[number].register_forward_hook(partial(_after_block, turn))


def _after_block(turn: int, block: nn.Module, inputs: Any, output: Any) -> Any:
    if (now := _PASS.get()) is None:
        return output
    if block.training and getattr(block, "gradient_checkpointing", False):
        raise PrismError("a memory is not read when blocks are recomputed. Turn checkpointing off.")
    states_BLD = output if isinstance(output, Tensor) else output[0]
    if turn == 0:
        with torch.autocast(states_BLD.device.type, enabled=False):
            keys_BLE, now.sums_BLE = now.memory.token_keys(
                states_BLD.detach(), now.is_keyed_BL, now.before_B1E
            )
            now.mix_BLD = now.reader(keys_BLE)
    assert now.mix_BLD is not None
    states_BLD = states_BLD + (now.memory.sizes[turn] * now.mix_BLD).to(states_BLD.dtype)
    return states_BLD if isinstance(output, Tensor) else (states_BLD, *output[1:])


@contextmanager
def _during(now: _Pass) -> Iterator[None]:
    token = _PASS.set(now)
    try:
        yield
    finally:
        _PASS.reset(token)


def run(backbone: Any, memory: Memory, reader: Reader, inputs: dict[str, Any]) -> Any:
    """The backbone's output for these keyword arguments, with the memory read."""
    cache = _cache_in(inputs.values())
    sums = _sums_in(cache)
    before_B1E = sums.keys[:, 0, -1:] if sums and sums.get_seq_length() else None
    now = _Pass(memory, reader, _is_keyed(inputs, before_B1E is not None), before_B1E)
    with _during(now):
        outputs = backbone(**inputs)
    if (cache := _cache_in(outputs.values())) is not None:
        if (sums := _sums_in(cache)) is None:
            cache.layers.append(sums := _Sums())
        assert now.sums_BLE is not None
        sums.update(now.sums_BLE[:, None], now.sums_BLE[:, None])
    return outputs


def _cache_in(values: Iterable[Any]) -> Any:
    return next((one for one in values if isinstance(one, Cache)), None)


def _sums_in(cache: Any) -> Any:
    return next((one for one in getattr(cache, "layers", ()) if isinstance(one, _Sums)), None)


def _is_keyed(inputs: dict[str, Any], has_past: bool) -> Tensor:
    """Padding has no key. Nor has a sequence's first token, whose state is an attention sink."""
    given = inputs["input_ids"] if inputs.get("input_ids") is not None else inputs["inputs_embeds"]
    batch, length = given.shape[:2]
    mask = inputs.get("attention_mask")
    if isinstance(mask, Tensor) and mask.dim() == 2:
        return ((mask.long().cumsum(1) > 1) & mask.bool())[:, -length:]
    positions = inputs.get("position_ids")
    if positions is None:
        positions = torch.arange(length, device=given.device) + has_past
    return (positions > 0).expand(batch, length)
