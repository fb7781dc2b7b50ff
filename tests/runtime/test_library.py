"""The ops under torch.compile, and the torch.library ops behind that."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch_geometric.nn import GCNConv

import edgefuse
from tests.support import only_entry, random_edges

SOURCES, TARGETS, COUNT = 12, 9, 60
EDGES = random_edges(SOURCES, TARGETS, COUNT)
CALLS = {
    **{
        reduce: (
            lambda graph, x, weight, reduce=reduce: edgefuse.spmm(graph, x, weight, reduce),
            (SOURCES, 5),
            (COUNT,),
        )
        for reduce in ("sum", "mean", "max")
    },
    "sddmm": (edgefuse.sddmm, (SOURCES, 2, 5), (TARGETS, 2, 5)),
    "softmax": (edgefuse.edge_softmax, (COUNT, 2)),
    "attention": (edgefuse.attention, (TARGETS, 2, 5), (SOURCES, 2, 5), (SOURCES, 2, 5), (COUNT,)),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def case(call, dtype=torch.float32):
    torch.compiler.reset()
    leaves = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in call[1:]]
    return edgefuse.Graph(EDGES, (SOURCES, TARGETS)), leaves


def results(op, graph, leaves):
    out = op(graph, *leaves)
    return [out, *torch.autograd.grad(out.square().sum(), leaves)]


@each_call
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_op_compiles_with_no_graph_break_and_keeps_its_bits(call, dtype):
    graph, leaves = case(call, dtype)
    eager = results(call[0], graph, leaves)
    edgefuse.report(reset=True)
    compiled = torch.compile(lambda *given: call[0](*given), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        results(compiled, graph, leaves),
        eager,
        **{} if call[0] is edgefuse.edge_softmax else {"rtol": 0, "atol": 0},
    )
    assert only_entry().name == "edgefuse ops under torch.compile"


def test_one_compiled_function_serves_many_graphs_and_their_default_weights():
    torch.compiler.reset()
    product = torch.compile(lambda graph, x: edgefuse.spmm(graph, x) + 1, fullgraph=True, backend="aot_eager")
    for step in range(3):
        matrix, x = torch.randn(4, 4).triu().roll(step, 0), torch.randn(4, 3)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            out = product(edgefuse.Graph.from_sparse(matrix.to_sparse()), x)
        torch.testing.assert_close(out, matrix @ x + 1)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "edgefuse":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


def opcheck_all_in(function, *arguments):
    recorder = Recorder()

    def backend(module, _):
        def run(*inputs):
            with recorder:
                return module(*inputs)

        return run

    out = torch.compile(lambda *given: function(*given), fullgraph=True, backend=backend)(*arguments)
    with recorder:
        out.sum().backward()
    for op, args in recorder.calls:
        forward = op is torch.ops.edgefuse.execute.default
        args = torch.utils._pytree.tree_map_only(
            torch.Tensor,
            lambda t, forward=forward: t.detach().requires_grad_(forward and t.requires_grad),
            args,
        )
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}
    return {op.__name__.partition(".")[0] for op, _ in recorder.calls}


@each_call
def test_opcheck(call):
    graph, leaves = case(call)
    assert opcheck_all_in(call[0], graph, *leaves) >= {"execute", "execute_backward"}


def test_opcheck_of_a_layer():
    torch.compiler.reset()
    with edgefuse.patch():
        checked = opcheck_all_in(GCNConv(5, 3), torch.randn(SOURCES, 5), EDGES)
    assert checked == {"recognise", "degree_values", "execute", "execute_backward"}
