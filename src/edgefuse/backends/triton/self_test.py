"""Before a kernel first touches a user's tensors on a device, it must agree with the reference on a sample.

The sample is our own: a user's values might be all zero, or cancel so that no tolerance is right. It has the same
types, strides and alignment, so Triton runs the same binary on it.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from edgefuse.backends import reference
from edgefuse.backends.triton import launch
from edgefuse.backends.triton.kernels import Operand, Variant
from edgefuse.backends.triton.schedule import MAX_SUMMED_FEATURES
from edgefuse.core import process
from edgefuse.core.errors import CompileError
from edgefuse.graph.devices import cacheable
from edgefuse.graph.resident import Resident
from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Apply, Domain, Input, Round, walk
from edgefuse.ir.program import BITS, words_for

_SOURCES = 23  # in the sample
_DEGREES = (2, 0, 1, 3, 0, 4)  # of the rows after its hub; the rest have one or two edges
_TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 2e-3, "bfloat16": 2e-2}

_failures: dict[tuple[Variant, torch.device], str] = {}
distrusted: dict[torch.device, str] = {}  # where some kernel gave a wrong result


def check(variant: Variant, device: torch.device) -> None:
    """Raises CompileError unless the variant compiles and is right."""
    if (variant, device) not in _failures:
        with process.lock:
            _failures[variant, device] = _failure(variant, device)
    if reason := _failures[variant, device]:
        raise CompileError(reason)


def _failure(variant: Variant, device: torch.device) -> str:
    """Why the variant cannot be used, or ""."""
    name = f"the Triton kernel of {variant.task.name}"
    if variant.block[2] > MAX_SUMMED_FEATURES:
        return f"{name} would sum over more than {MAX_SUMMED_FEATURES} features"
    with cacheable(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        try:
            results, expected = _run_both(variant, device)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton's errors have no base class, and it also runs a C compiler
            return f"{name} did not compile: {type(error).__name__}: {str(error).strip()[-300:]}"
        if all(_agree(variant, *pair) for pair in zip(results, expected, strict=True)):
            return ""
    distrusted[device] = f"{name} disagreed with the reference on {device}"
    return distrusted[device]


@functools.cache
def _edges(rows: int, hub: int, is_sorted: bool) -> np.ndarray:
    random = np.random.default_rng(0)
    degrees = [hub, *_DEGREES, *random.integers(1, 3, rows - len(_DEGREES) - 1)]
    targets = np.repeat(np.arange(rows), degrees)
    edges = np.stack([random.integers(0, _SOURCES, len(targets)), targets])
    return edges[:, np.lexsort(edges) if is_sorted else random.permutation(len(targets))]


def _run_both(variant: Variant, device: torch.device) -> tuple[list[Tensor], list[Tensor]]:
    """The kernel's results on the sample, and the reference's."""
    task = variant.task
    program = variant.task.program
    targets = variant.block[0] + len(_DEGREES) + 1
    piece = (
        variant.schedule.unroll + 1
    )  # so that the loops over a piece, and over the hub's pieces, run twice
    edges = _edges(targets, piece * piece, not variant.has_ids)
    ends = (torch.from_numpy(end.astype(variant.index)).to(device) for end in edges)
    graph = Resident(next(ends), next(ends), (_SOURCES, targets), piece)
    rows = {
        Domain.SOURCE: _SOURCES,
        Domain.TARGET: targets,
        Domain.EDGE: edges.shape[1],
        Domain.SHARED: 1,
    }
    tensors = {}
    inputs = []
    for at, (read, operand) in enumerate(zip(program.inputs, variant.operands, strict=True)):
        values, on_device = _sample(variant, at, read, operand, rows[read.domain], device)
        if operand.is_arranged:
            values = values[torch.from_numpy(np.lexsort(edges).argsort())]
        row = task.row_shape(read.wide, task.dtypes[at])
        tensors[read.name] = values.reshape(row if read.domain is Domain.SHARED else (len(values), *row))
        inputs.append(on_device)
    dtype = getattr(torch, task.arithmetic)
    side_outputs = {
        output.name: torch.zeros(targets, *task.row_shape(output.wide), dtype=dtype)
        for output in program.side_outputs
    }
    filled = [output.to(device, copy=True) for output in side_outputs.values()]
    results = [each.cpu() for each in (launch.run(variant, graph, False, inputs, filled), *filled)]
    expected = reference.run(task, Topology(edges[0], edges[1], _SOURCES, targets), tensors | side_outputs)
    if program.score is not None:  # the peak of an empty row is never read
        results[1][np.setdiff1d(np.arange(targets), edges[1])] = 0
    return results, [expected, *side_outputs.values()]


def _sample(
    variant: Variant, at: int, read: Input, operand: Operand, rows: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """An input on the CPU and on the device.

    It holds eighths, so that sums and products are exact and ties occur, small enough that no exp of a dot overflows.
    """
    task = variant.task
    offset = int(not operand.is_aligned)
    is_mask = task.dtypes[at] == BITS
    shape = (rows, task.head_count, words_for(task.width) if is_mask else task.width if read.wide else 1)
    last = sum(max(size - 1, 0) * stride for size, stride in zip(shape, operand.strides, strict=True))
    extent = offset + last + 1
    ops = {node.op for node in walk(*task.program.roots) if isinstance(node, Apply)}
    random = np.random.default_rng(at)
    values = random.integers(1, 9, extent) / 8
    if not ops & {"log", "log1p", "sqrt"}:
        values *= random.choice([-1, 1], extent)
    if read.wide and task.program.sums_features:
        values /= 2 ** int(math.log2(max(task.width, 1)) / 4)
    words = random.integers(-(1 << 15), 1 << 15, extent)
    flat = torch.from_numpy(words if is_mask else values).to(getattr(torch, task.dtypes[at]))
    return flat.as_strided(shape, operand.strides, offset), flat.to(device, copy=True)[offset:]


def _agree(variant: Variant, ours: Tensor, expected: Tensor) -> bool:
    if variant.task.result == BITS:
        return torch.equal(ours, expected)
    types = {variant.task.result, variant.task.arithmetic}
    types |= {node.dtype for node in walk(*variant.task.program.roots) if isinstance(node, Round)}
    tolerance = max(_TOLERANCES[name] for name in types)
    ours = ours.double()
    expected = expected.double()
    finite = expected[expected.isfinite()].abs()
    scale = float(finite.mean()) if len(finite) else 0.0
    return torch.allclose(ours, expected, tolerance, tolerance * max(scale, 1e-2), equal_nan=True)
