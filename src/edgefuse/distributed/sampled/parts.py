"""The fixed parts of a batch: how many there are, which worker takes which, and the sum of their results.

The sum follows one binary tree over the parts, whoever computed them, so its bits do not depend on the workers.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from edgefuse.distributed.comm.communicator import Communicator, is_summed_whole

_MAX_DEFAULT_PARTS = 4  # each part samples again the neighbours that it has in common with the others
_MIN_DEFAULT_PART_SIZE = 16


def default_count(batch_size: int) -> int:
    """A power of two. It must not depend on the number of workers."""
    count = _MAX_DEFAULT_PARTS
    while count > 1 and batch_size < count * _MIN_DEFAULT_PART_SIZE:
        count //= 2
    return count


def cut(batch: Tensor, batch_size: int, count: int) -> tuple[Tensor, ...]:
    """A short batch gets fewer parts and not smaller ones, which a batch norm might refuse."""
    part_size = max(batch_size // count, 1)
    return batch.tensor_split(min(max(len(batch) // part_size, 1), count))


def assigned(count: int, shares: Sequence[float]) -> list[range]:
    """The parts of each rank, in proportion to its share."""
    ends = [int(count * end / sum(shares) + 0.5) for end in itertools.accumulate(shares)]
    return [range(start, end) for start, end in itertools.pairwise([0, *ends])]


def _halves(node: range) -> tuple[range, range]:
    middle = (len(node) + 1) // 2
    return node[:middle], node[middle:]


def _subtrees(node: range, own: range) -> Iterator[range]:
    """The largest nodes of the tree that hold only these parts."""
    if own.start <= node.start and node.stop <= own.stop:
        yield node
    elif max(own.start, node.start) < min(own.stop, node.stop):
        for half in _halves(node):
            yield from _subtrees(half, own)


def _computed(node: range, result_of: Callable[[int], Tensor]) -> Tensor:
    if len(node) == 1:
        return result_of(node.start)
    left, right = _halves(node)
    return _computed(left, result_of).add_(_computed(right, result_of))


def _joined(node: range, known: Mapping[range, Tensor]) -> Tensor:
    if node in known:
        return known[node]
    left, right = _halves(node)
    return _joined(left, known) + _joined(right, known)


def total(
    comm: Communicator, ranges: Sequence[range], result_of: Callable[[int], Tensor], like: Tensor, label: str
) -> Tensor:
    """A collective. `result_of` gives a new vector `like` that one, and is called for this rank's parts, in order."""
    root = range(ranges[-1].stop)
    nodes = [list(_subtrees(root, each)) for each in ranges]
    own = [_computed(node, result_of) for node in nodes[comm.rank]]
    if comm.size == 1:
        return own[0]

    def joined(arrived: list[Tensor]) -> Tensor:
        known: dict[range, Tensor] = {}
        for of_rank, flat in zip(nodes, arrived, strict=True):
            known.update(zip(of_rank, flat.tensor_split(len(of_rank) or 1), strict=False))
        return _joined(root, known)

    nothing = like.new_empty(0)
    if is_summed_whole(like.nbytes, comm.size):
        whole = own[0] if len(own) == 1 else torch.cat([nothing, *own])
        return joined(comm.post(label, [whole] * comm.size, like).wait()).clone()
    slices = [vector.tensor_split(comm.size) for vector in own]
    outgoing = [torch.cat([nothing, *(each[rank] for each in slices)]) for rank in range(comm.size)]
    return torch.cat(comm.all_gather(joined(comm.post(label, outgoing, like).wait()), label))
