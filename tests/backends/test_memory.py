"""A result's memory is used again only when nothing can still see it."""

import weakref

import pytest
import torch

from edgefuse import Graph, spmm
from edgefuse.graph.graph import topology_of

NODES = 2**15
LOOPS = torch.arange(NODES).repeat(2, 1)


def product(graph, value):
    return spmm(graph, torch.full((NODES, 64), value))


def test_a_dropped_result_is_used_again_and_is_an_ordinary_tensor():
    graph = Graph(LOOPS)
    with torch.inference_mode():
        first = product(graph, 1.0).untyped_storage()._cdata
    taken = [torch.empty(1).untyped_storage() for _ in range(100)]  # would get that identity if it were free
    out = product(graph, 2.0)
    assert out.untyped_storage()._cdata == first not in [storage._cdata for storage in taken]
    assert (out._base, out.is_inference(), out.is_contiguous(), out.unique().tolist()) == (
        None,
        False,
        True,
        [2],
    )


HOLDERS = {
    "tensor": lambda out: lambda: out,
    "view": lambda out: lambda view=out[5:]: view,
    "detached": lambda out: lambda alias=out.detach(): alias,
    "numpy": lambda out: lambda array=out.numpy(): torch.from_numpy(array),
    "dlpack": lambda out: lambda alias=torch.from_dlpack(out): alias,
    "storage": lambda out: lambda storage=out.untyped_storage(): torch.empty(0).set_(storage),
    "weak storage": lambda out: (
        lambda ref=weakref.ref(out.untyped_storage()): (
            torch.empty(0).set_(ref()) if ref() is not None else torch.ones(1)
        )
    ),
    "autograd": lambda out: lambda node=(out * torch.ones(1, requires_grad=True)).grad_fn: node._saved_self,
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_a_result_that_is_still_held_is_never_overwritten(hold):
    graph = Graph(LOOPS)
    read = hold(product(graph, 1.0))
    for value in (2.0, 3.0, 4.0):
        product(graph, value)
        assert read().unique().tolist() == [1]


@pytest.mark.parametrize(
    "change", [lambda out: out.share_memory_(), lambda out: out.untyped_storage().resize_(0)]
)
def test_memory_that_was_shared_or_resized_is_not_used_again(change):
    graph = Graph(LOOPS)
    change(product(graph, 1.0))
    out = product(graph, 2.0)
    assert (out.is_shared(), out.unique().tolist()) == (False, [2])


def test_many_graphs_keep_no_more_than_one():
    held = [Graph(LOOPS) for _ in range(5)]
    for graph in held:
        size = product(graph, 1.0).nbytes
    assert sum(topology_of(graph).memo.once("results", list).nbytes for graph in held) == size
