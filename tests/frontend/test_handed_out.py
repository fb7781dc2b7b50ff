"""What programs do with a lazy tensor that a layer or a gather has handed them."""

import copy
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch_geometric.nn import MLP, GCNConv, GINConv, GINEConv, GraphConv, MessagePassing, SAGEConv
from torch_geometric.nn.aggr import MultiAggregation

import edgefuse
from edgefuse.frontend.lazy.tensor import Lazy
from tests.support import stages_at_any_size

pytestmark = [pytest.mark.cpu_kernels, pytest.mark.cpu_tensors]

NODES, ROWS, WIDTH = 30, 100, 12


def gathered():
    torch.manual_seed(0)
    table = torch.randn(NODES, WIDTH, requires_grad=True)
    return table, table[torch.randint(NODES, (ROWS,))].tanh()


def as_data_of_a_parameter(z):
    weight = nn.Parameter(torch.zeros(1))
    view = z.detach()[5:]
    weight.data = view
    weight.data.mul_(2)
    return weight + view + z.detach()[5:]


def as_data_in_inference_mode(z):
    with torch.inference_mode():
        buffer = torch.zeros(1)
        buffer.data = z * 2
        return buffer + 1


def with_sparse_matrices(z):
    matrix = torch.eye(ROWS).roll(1, 0).to_sparse_csr()
    return matrix @ z + (z.detach() * 2 + torch.eye(ROWS, WIDTH).to_sparse_csr())


def copied_together(z):
    return torch.stack(copy.deepcopy([z.detach() * factor for factor in range(20)]))


def copied_as_a_parameter(z):
    weight = nn.Parameter(z.detach())
    weight.scale = 3
    twins = [copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))]
    assert all(type(twin) is nn.Parameter for twin in twins)
    return twins[0] + twins[1] * twins[1].scale


def traced(z):
    return torch.jit.trace(nn.Linear(WIDTH, 3), z.detach())(torch.ones(2, WIDTH))


def row_by_row(z):
    z = z * 2
    rows = [z[at : at + 2] for at in range(20)] + [z[torch.tensor([at - 1])] for at in range(20)]
    assert type(rows[19]) is type(rows[-1]) is torch.Tensor
    rows[19].mul_(3)
    return torch.cat([*rows, z])


def in_pieces(z):
    pieces = [*z.exp(), *z.sin().split(5)]
    assert all(type(piece) is torch.Tensor for piece in pieces)
    return torch.vstack(pieces)


USES = [
    *(as_data_of_a_parameter, as_data_in_inference_mode, with_sparse_matrices, copied_together),
    *(copied_as_a_parameter, traced, row_by_row, in_pieces),
]


@pytest.mark.filterwarnings("ignore:Sparse CSR", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize("use", USES)
def test_a_use_gives_stock_s_result(use):
    def run(kind):
        table, z = gathered()
        assert type(z) is kind
        out = use(z)
        if out.requires_grad:
            out.square().sum().backward()
        return out, table.grad

    stock = run(torch.Tensor)
    with stages_at_any_size(), edgefuse.patch():
        torch.testing.assert_close(run(Lazy), stock, rtol=1e-4, atol=1e-4)


def test_it_can_become_a_parameter_s_data_after_the_patch_has_ended():
    with stages_at_any_size(), edgefuse.patch():
        _, z = gathered()
    assert type(z) is Lazy
    torch.testing.assert_close(as_data_of_a_parameter(z), as_data_of_a_parameter(gathered()[1]))


def test_a_running_average_lets_go_of_earlier_steps():
    conv = GCNConv(WIDTH, WIDTH)
    x = torch.randn(3000, WIDTH)
    edge_index = torch.randint(3000, (2, 20_000))
    results = []
    with stages_at_any_size(), edgefuse.patch(), torch.no_grad():
        average = conv(x, edge_index)
        for _ in range(40):
            out = conv(x, edge_index)
            results.append(weakref.ref(out.cell.expr))
            average = 0.9 * average + 0.1 * out
    assert sum(result() is not None for result in results) <= 13
    torch.testing.assert_close(average, conv(x, edge_index), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", [GCNConv, SAGEConv, GraphConv])
def test_a_layer_defers_although_only_its_result_is_large(kind):
    conv = kind(8, 64)
    x = torch.randn(33_000, 8)
    edge_index = torch.randint(33_000, (2, 100_000))

    def step():
        out = conv(x, edge_index)[:100]
        return out, torch.autograd.grad(out.square().mean(), list(conv.parameters()))

    stock = step()
    with stages_at_any_size():
        pass  # which forgets an earlier test's use of torch.compile
    with edgefuse.patch():
        for _ in range(2):
            torch.testing.assert_close(step(), stock, rtol=1e-4, atol=1e-5)
    assert edgefuse.report().layers[-1].method.endswith("for the rows that are read")


class Watched(nn.Module):
    """A network that notes what it is given, and then writes to it."""

    def __init__(self):
        super().__init__()
        self.kinds = []
        self.network = MLP([WIDTH, 16, WIDTH])

    def forward(self, x):
        self.kinds.append(type(x))
        return self.network(x.mul_(2))


class Updating(MessagePassing):
    def __init__(self, network, aggr):
        super().__init__(aggr)
        self.network = network

    def forward(self, x, edge_index):
        return self.propagate(
            edge_index, x=self.propagate(edge_index, x=x, is_last=False).tanh(), is_last=True
        )

    def update(self, total, is_last):
        return self.network(total) if is_last else total


NETWORKS = {
    "own sum": lambda network: (Updating(network, "sum"),),
    "own mean": lambda network: (Updating(network, "mean"),),
    "own max and min": lambda network: (Updating(network, MultiAggregation(["max", "min"], mode="sum")),),
    "gin": lambda network: (GINConv(network),),
    "gin with eps": lambda network: (GINConv(network, eps=0.5),),
    "gin with a learned eps": lambda network: (GINConv(network, train_eps=True),),
    "gin that narrows": lambda network: (GINConv(nn.Sequential(nn.Linear(2 * WIDTH, WIDTH), network)),),
    "gine": lambda network: (GINEConv(network), torch.randn(1500, WIDTH)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_the_network_of_a_layer_on_a_large_graph_gets_a_lazy_tensor(name):
    conv, *more = NETWORKS[name](Watched())
    x = torch.randn(ROWS, WIDTH * (1 + name.endswith("narrows")), requires_grad=True)
    before, edge_index = x.detach().clone(), torch.randint(ROWS, (2, 1500))

    def step(layer):
        out = layer(x, edge_index, *more)
        gradients = torch.autograd.grad(out.sin().mean(), [x, *layer.parameters()])
        return out, gradients, list(layer.buffers())

    stock = step(copy.deepcopy(conv))
    with stages_at_any_size(), edgefuse.patch():
        torch.testing.assert_close(step(conv), stock, rtol=1e-4, atol=1e-5)
    assert [module.kinds for module in conv.modules() if type(module) is Watched] == [[Lazy]]
    assert torch.equal(x, before)


def test_autograd_follows_a_foreach_op_on_a_view():
    def gradient():
        table, rows = gathered()
        column = (rows * 3)[:, 0]
        torch._foreach_mul_([column], 2)
        column.square().sum().backward()
        return table.grad

    stock = gradient()
    with stages_at_any_size(), edgefuse.patch():
        torch.testing.assert_close(gradient(), stock, atol=1e-4, rtol=1e-5)


def test_a_foreach_op_on_what_backward_needs_is_refused_as_in_stock():
    with stages_at_any_size(), edgefuse.patch():
        _, rows = gathered()
        assert type(rows) is Lazy
        with torch.no_grad():
            torch._foreach_mul_([rows], 2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            rows.sum().backward()
