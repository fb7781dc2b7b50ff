"""Runs tests that were written for the CPU on a device: a GPU, or a simulation of one.

The simulation keeps a CPU storage behind each meta tensor, and gives those to Triton's interpreter. As a GPU does,
it refuses NumPy and ops that mix devices, so it tests the host's side of the back end.
"""

import contextlib
import os
import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext, _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import edgefuse
from edgefuse.graph import devices
from edgefuse.jit import triton_compiler
from edgefuse.runtime.torch_state import is_composite, run_parts

_MAY_MIX = {"copy_", "_to_copy", "index", "index_put", "index_put_", "_index_put_impl_"}
_WAIT = {"_local_scalar_dense", "nonzero", "equal", "allclose", "masked_select", "_unique2", "bincount"}
_WITH_VALUES = (torch.tensor, torch.as_tensor, torch.asarray)
waits = []  # each op for which the host would have waited for a GPU


class Placing(DeviceContext):
    """As `torch.set_default_device`, but edgefuse itself gets no help from it."""

    __enter__, __exit__ = TorchFunctionMode.__enter__, TorchFunctionMode.__exit__

    def __init__(self, device):
        super().__init__(device)
        self._device, self._ours = torch.device(device), os.path.dirname(edgefuse.__file__)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in _device_constructors() and not any(torch.is_tensor(each) for each in args):
            device = kwargs.get("device")
            if device is None and not sys._getframe(1).f_code.co_filename.startswith(self._ours):
                device = self._device
            if device is not None and torch.device(device) == self._device:
                if function not in _WITH_VALUES and "generator" not in kwargs:
                    return function(*args, **kwargs | {"device": device})
                plain = {name: value for name, value in kwargs.items() if name != "requires_grad"}
                made = function(*args, **plain | {"device": "cpu"}).to(device)
                return made.requires_grad_() if kwargs.get("requires_grad") else made
        if function is torch.Tensor.new_tensor and args[0].is_meta:  # which would drop the values
            return torch.tensor(args[1], **{"dtype": args[0].dtype} | kwargs | {"device": "cpu"}).to("meta")
        if function is torch.Tensor.__getitem__ and args[0].is_meta:  # and so would a list as an index
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            return args[0][tuple(torch.tensor(p, device="cpu") if isinstance(p, list) else p for p in parts)]
        return function(*args, **kwargs)


def unplaced():
    """Without `Placing`. Under any mode our samplers step aside, and torch.compile may call `max` for `numel`."""
    is_placing = isinstance(torch.overrides._get_current_function_mode(), Placing)
    return torch.overrides._pop_mode_temporarily() if is_placing else contextlib.nullcontext()


def _behind(tensor):
    if not tensor.is_meta:
        return tensor
    storage = tensor.untyped_storage()
    held = vars(storage).setdefault("held", torch.UntypedStorage(0))
    if held.nbytes() < storage.nbytes():
        held.resize_(storage.nbytes())
    with torch._C._DisableTorchDispatch():
        plain = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return plain.set_(held, tensor.storage_offset(), tensor.shape, tensor.stride())


def _lifted(tensor):
    if tensor.layout != torch.strided:
        pytest.skip("the simulated device has no sparse tensors")
    if tensor._is_zerotensor():
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    lifted = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    vars(lifted.untyped_storage())["held"] = (
        tensor.clone() if tensor.storage_offset() else tensor
    ).untyped_storage()
    return lifted


class Simulating(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if set(types) - {torch.Tensor, torch.nn.Parameter}:
            return NotImplemented
        if is_composite(op):  # as in inference mode
            with self:
                return run_parts(op, args, kwargs or {})
        kwargs, name = kwargs or {}, op._schema.name.partition("::")[2]
        tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        target = kwargs.get("device") or next((each.device for each in tensors if each.is_meta), None)
        is_there = target is not None and target.type == "meta"
        if op.is_view or name in ("resize_", "set_") or not (is_there or any(t.is_meta for t in tensors)):
            return op(*args, **kwargs)
        if name not in _MAY_MIX and any(each.is_cpu and each.dim() for each in tensors):
            raise RuntimeError(f"{op} expected all tensors to be on the same device")
        is_masked = name == "index" and any(each.dtype == torch.bool for each in tensors[1:])
        if name in _WAIT or is_masked or not is_there or (name == "copy_" and args[0].is_cpu):
            waits.append(name)
        held, options = tree_map_only(torch.Tensor, _behind, (args, kwargs))
        out = op(*held, **options | ({"device": torch.device("cpu")} if "device" in kwargs else {}))
        if op._schema.is_mutable and torch.is_tensor(out):
            return kwargs.get("out", args[0])
        return tree_map_only(torch.Tensor, _lifted, out) if is_there else out


@contextlib.contextmanager
def on(device):
    with contextlib.ExitStack() as stack:
        if device == "simulated":
            patch, launch = stack.enter_context(pytest.MonkeyPatch.context()), triton_compiler.launch

            def launch_behind(source, grid, count, *tensors):
                assert all(each.is_meta for each in tensors)
                with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                    launch(source, grid, count, *map(_behind, tensors))

            patch.setattr(devices, "GPUS", ("meta",))
            patch.setattr(triton_compiler, "launch", launch_behind)
            patch.setattr(
                torch.Tensor, "data_ptr", lambda tensor: torch._C.TensorBase.data_ptr(_behind(tensor))
            )
            patch.setattr(torch.UntypedStorage, "data_ptr", _address)
            stack.enter_context(Simulating())
        stack.enter_context(Placing("meta" if device == "simulated" else device))
        yield


def _address(storage):
    return storage._cdata if storage.device.type == "meta" else torch._C.StorageBase.data_ptr(storage)
