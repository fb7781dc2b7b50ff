"""Matrix products on nodes, for the fast paths."""

from collections.abc import Sequence

from torch import Tensor

from edgefuse.backends.cpu.products import Projection
from edgefuse.runtime.executors import executor_for


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As torch's `linear`."""
    return project([x], [([weight], bias)])[0]


def project(inputs: Sequence[Tensor], projections: Sequence[Projection]) -> Sequence[Tensor]:
    """For each projection, its bias plus the sum of `x @ weight.T` over the inputs, in one pass over those."""
    return executor_for(*inputs).project(inputs, projections)
