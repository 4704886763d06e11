"""A second torch device that computes on the CPU, and is as strict about mixing as a GPU.

It finds tensors that were left on the wrong device, and runs the branches that are not for a CPU.
It says nothing of CUDA's kernels, precision, memory or speed. It cannot be taken out of a process.
"""

from functools import cache

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

aten = torch.ops.aten
# On a GPU too, the indices of these may be on the CPU.
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def _lazy_init(self):
        pass


_setup_privateuseone_for_python_backend("pretend", Backend())
DEVICE = torch.device("pretend", 0)


class Held(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        held = torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            values.stride(),
            values.storage_offset(),
            dtype=values.dtype,
            device=DEVICE,
        )
        held.values_on_cpu = values
        return held

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return compute(operation, args, kwargs or {})

    def __getitem__(self, key):
        return super().__getitem__(as_tensors(key))

    def __setitem__(self, key, value):
        value = value if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=self.dtype)
        super().__setitem__(as_tensors(key), value)

    def tolist(self):
        return self.values_on_cpu.tolist()

    def __format__(self, style):
        return format(self.values_on_cpu, style)

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy


def as_tensors(key):
    """torch itself would put a list or an array on the device, by a way that we cannot catch."""
    if isinstance(key, tuple):
        return tuple(map(as_tensors, key))
    if isinstance(key, list):
        return torch.tensor(key, dtype=torch.long)
    return torch.from_numpy(key) if isinstance(key, np.ndarray) else key


# These two stand in for torch's pytree, which took most of a test's time.
def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def mapped(kind, change, value):
    if type(value) in (list, tuple):
        return type(value)(mapped(kind, change, one) for one in value)
    return change(value) if isinstance(value, kind) else value


def on_cpu(value):
    return mapped(Held, lambda held: held.values_on_cpu, value)


@cache
def has_aliases(operation):
    return any(one.alias_info for one in operation._schema.returns)


def check_placement(operation, args, kwargs):
    checked = (args, *kwargs.values())
    if operation.overloadpacket in INDEXING and isinstance(args[0], Held):
        checked = (args[0], args[2:])
    if any(not isinstance(tensor, Held) and tensor.dim() for tensor in tensors_in(checked)):
        raise RuntimeError(f"{operation} was given tensors on two devices")


def compute(operation, args, kwargs):
    is_there = any(isinstance(one, Held) for one in tensors_in((args, *kwargs.values())))
    target = kwargs.get("device")
    goes_there = is_there if target is None else target.type == DEVICE.type
    if not (is_there or goes_there):
        return operation(*args, **kwargs)
    if operation is aten.copy_.default:
        goes_there = isinstance(args[0], Held)
    elif is_there:
        check_placement(operation, args, kwargs)
    plain_kwargs = {name: on_cpu(value) for name, value in kwargs.items()}
    if target is not None and goes_there:
        plain_kwargs["device"] = torch.device("cpu")
    result = operation(*on_cpu(args), **plain_kwargs)
    if not goes_there or result is None:
        return result
    result = mapped(torch.Tensor, Held, result)
    if is_there and has_aliases(operation):
        return return_and_correct_aliasing(operation, args, kwargs, result)
    return result


class Creating(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return compute(operation, args, kwargs or {})


def install():
    """Call it before `training` or `attribution` is imported."""
    from prism.compute import runtime
    from prism.inference import lm

    runtime.default_device = lm.default_device = lambda: DEVICE
    # Moving a module then keeps its parameters tied, as moving to a GPU does.
    torch.__future__.set_swap_module_params_on_conversion(True)
    # `with torch.device(...)` lists the functions that it acts on once, and must list the real one.
    with torch.device("meta"):
        torch.tensor([])
    make_tensor, new_tensor, generator = torch.tensor, torch.Tensor.new_tensor, torch.Generator

    # These reach the device by a way that Python cannot catch.
    def tensor(data, *, device=None, **settings):
        return make_tensor(data, **settings).to(device)

    class Generator(generator):
        def __new__(cls, device="cpu"):
            return generator()

    torch.tensor, torch.Generator = tensor, Generator
    Held.new_tensor = lambda held, data, **settings: new_tensor(
        held.values_on_cpu, data, **settings
    ).to(DEVICE)
    Creating().__enter__()
    there = torch.ones(2, device=DEVICE)
    with pytest.raises(RuntimeError, match="two devices"):
        there + torch.ones(2)
    with pytest.raises(RuntimeError):
        there.numpy()
