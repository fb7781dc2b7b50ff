"""A sampled batch's features are read through `n_id`, and keep the values of the moment when it was drawn."""

import copy
import ctypes
import gc
import io
import pickle
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader
from torch_geometric.nn import GAT, GCN, GraphSAGE, SAGEConv, to_hetero

import edgefuse
from edgefuse.core import watch
from edgefuse.frontend.lazy.tensor import is_pending
from edgefuse.ir.break_even import BreakEven

pytestmark = [pytest.mark.cpu_kernels, pytest.mark.cpu_tensors, pytest.mark.usefixtures("small_stages")]

NODES, WIDTH = 900, 12


@pytest.fixture(autouse=True)
def small_gathers(monkeypatch):
    monkeypatch.setattr("edgefuse.backends.cpu.row_gather._MIN_BYTES", 1)


def graph(x=None):
    x = torch.randn(NODES, WIDTH) if x is None else x
    return Data(x=x, edge_index=torch.randint(NODES, (2, 12 * NODES)), y=torch.randint(5, (NODES,)))


def reloaded(x):
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def train(model, batches, loss_of):
    """The losses and the last gradients, and the edges and sources of each step's kernels."""
    model = copy.deepcopy(model)
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    losses, kernels = [], []
    for seed, batch in enumerate(batches):
        torch.manual_seed(seed)
        optimiser.zero_grad()
        kernels.append([])
        with watch.auditing(lambda _, graph, *__: kernels[-1].append((graph.num_edges, graph.num_sources))):
            losses.append(loss_of(model, batch))
            losses[-1].backward()
        optimiser.step()
    return [losses, [each.grad for each in model.parameters()], torch.rand(1)], kernels


def assert_trains_like_stock(model, make_loader, loss_of):
    drawn = []

    def batches():
        for batch, _ in zip(make_loader(), range(4), strict=False):
            yield batch
            drawn.append(pickle.loads(pickle.dumps(batch)))

    with edgefuse.patch():
        ours, kernels = train(model, batches(), loss_of)
    stock = train(model, drawn, loss_of)[0]
    torch.testing.assert_close(ours[:2], stock[:2], rtol=1e-4, atol=2e-5)
    return drawn, kernels


def on_seeds(model, batch):
    out = model(batch.x, batch.edge_index)[: batch.batch_size]
    return functional.cross_entropy(out, batch.y[: batch.batch_size])


@pytest.mark.parametrize("kind", [GraphSAGE, GCN, GAT])
def test_the_first_step_is_already_cut_down(kind):
    data = graph()
    model = kind(WIDTH, 16, 3, 5, dropout=0.3)
    drawn, kernels = assert_trains_like_stock(
        model, lambda: NeighborLoader(data, [4, 4, 4], batch_size=4), on_seeds
    )
    assert all(torch.equal(batch.x, data.x[batch.n_id]) for batch in drawn)
    first_layer, second_layer, third_layer = (edges for edges, _ in kernels[0][:3])
    assert first_layer > 2 * second_layer > 4 * third_layer


@pytest.mark.parametrize("memory", [torch.clone, reloaded])
def test_the_first_layer_reads_the_whole_table(memory):
    data = graph(memory(torch.randn(NODES, WIDTH)))
    model = GraphSAGE(WIDTH, 16, 2, 5)
    _, kernels = assert_trains_like_stock(model, lambda: NeighborLoader(data, [5, 5], batch_size=8), on_seeds)
    assert [step[0][1] == NODES for step in kernels] == [False, True, True, True]


def test_both_ends_of_the_links_share_one_pass():
    def on_links(model, batch):
        z = model(batch.x, batch.edge_index)
        scores = (z[batch.edge_label_index[0]] * z[batch.edge_label_index[1]]).sum(-1)
        return functional.binary_cross_entropy_with_logits(scores, batch.edge_label)

    data = graph()
    model = GraphSAGE(WIDTH, 16, 2)
    ends = torch.tensor([[9, 3, 7, 12, 1, 5, 20], [20, 8, 2, 4, 6, 11, 0]])

    def loader():
        return LinkNeighborLoader(data, [4, 4], ends.repeat(1, 4), torch.rand(28), batch_size=7)

    _, kernels = assert_trains_like_stock(model, loader, on_links)
    assert [len(step) for step in kernels] == [3] * 4  # two layers forward, and the second backward


def test_a_node_type_whose_result_nobody_reads_is_not_computed(monkeypatch):
    monkeypatch.setattr("edgefuse.pyg.typed.terms.PLAIN_SUM", BreakEven(0, 0))  # so that no relation is small

    def on_users(model, batch):
        were_pending.append(is_pending(batch["user"].x))
        return model(batch.x_dict, batch.edge_index_dict)["user"][:4].square().mean()

    data = HeteroData(user={"x": torch.randn(NODES, WIDTH)}, item={"x": torch.randn(NODES, WIDTH)})
    for kind in (("user", "buys", "item"), ("item", "of", "user"), ("user", "knows", "user")):
        data[kind].edge_index = torch.randint(NODES, (2, 9 * NODES))
    model = to_hetero(GraphSAGE(WIDTH, 16, 2), data.metadata())
    were_pending = []
    assert_trains_like_stock(model, lambda: NeighborLoader(data, [4, 4], "user", batch_size=4), on_users)
    assert were_pending[:4] == [False, True, True, True]
    ran = {layer.name.partition("convs.")[2]: bool(layer.kernels) for layer in edgefuse.report().layers}
    assert ran["0.user__buys__item"] and (ran["1.item__of__user"] or ran["1.user__knows__user"])
    assert not ran["1.user__buys__item"]


@pytest.fixture
def conv():
    """A layer that has met a sampled batch, so that loaders give lazy features."""
    layer = SAGEConv(WIDTH, WIDTH)
    with edgefuse.patch():
        batch = first_batch(graph())
        layer(batch.x, batch.edge_index)[:8].sum()
        yield layer


def first_batch(data):
    return next(iter(NeighborLoader(data, [5, 5], batch_size=8)))


WRITES = {
    "in place": lambda x: x.zero_(),
    "through data": lambda x: x.data.zero_(),
    "through a view": lambda x: x.view(-1)[:].fill_(0),
    "through numpy": lambda x: x.numpy().fill(0),
    "by out": lambda x: torch.zeros(x.shape, out=x),
    "after sharing": lambda x: x.share_memory_().zero_(),
    "after resizing": lambda x: x.resize_(2 * NODES, WIDTH).zero_(),
    "after resizing its storage": lambda x: (x.untyped_storage().resize_(2 * x.nbytes), x.zero_()),
}


@pytest.mark.parametrize("memory", [torch.clone, reloaded])
@pytest.mark.parametrize("write", WRITES)
def test_a_later_write_to_the_table_reaches_only_later_batches(conv, write, memory):
    before = torch.randn(NODES, WIDTH)
    data = graph(memory(before))
    batch = first_batch(data)
    assert is_pending(batch.x) and not batch.x.cell.is_stored()
    out = conv(batch.x, batch.edge_index)[:8]
    WRITES[write](data.x)
    assert not data.x.any()
    torch.testing.assert_close(out, conv(before[batch.n_id.clone()], batch.edge_index)[:8])
    assert torch.equal(batch.x, before[batch.n_id.clone()])
    data.x = data.x[:NODES]
    assert not first_batch(data).x.any()


@pytest.mark.parametrize("alias", ["numpy", "dlpack", "from numpy", "memory map"])
def test_a_write_through_an_earlier_alias_does_not_reach_a_batch(conv, alias, tmp_path):
    before = torch.randn(NODES, WIDTH)
    x = before.clone()
    if alias == "memory map":
        array = np.memmap(tmp_path / "x", np.float32, "w+", shape=tuple(x.shape))
        array[:] = x.numpy()
    else:
        array = np.from_dlpack(x) if alias == "dlpack" else x.numpy()
    data = graph(x if alias in ("numpy", "dlpack") else torch.from_numpy(array))
    batch = first_batch(data)
    ctypes.memset(array.ctypes.data, 0, array.nbytes)
    assert not data.x.any()
    assert torch.equal(batch.x, before[batch.n_id.clone()])


def test_a_write_to_a_batch_or_its_ids_reaches_nothing_else(conv):
    data = graph()
    before = data.x.clone()
    one, other = first_batch(data), first_batch(data)
    ids = other.n_id.clone()
    one.x.numpy().fill(0)
    other.n_id.zero_()
    assert not one.x.any() and torch.equal(data.x, before) and torch.equal(other.x, before[ids])
    assert other.x.resize_(5000, WIDTH).shape == (5000, WIDTH)


def test_a_table_that_changes_at_every_step_is_copied_whole_only_once(conv):
    data = graph()
    batches, moves = [], 0
    for step in range(6):
        batches.append(first_batch(data))
        address = torch._C._data_address(data.x)
        data.x.fill_(step)
        moves += torch._C._data_address(data.x) != address
    assert moves == 1
    assert [batch.x.unique().tolist() for batch in batches[1:]] == [[step] for step in range(5)]


def test_a_nan_that_is_written_between_steps_reaches_the_gradients_as_in_stock(conv):
    data = graph()
    for _ in range(9):
        batch = first_batch(data)
        conv(batch.x, batch.edge_index)[:8].sum().backward()
    del batch
    data.x[8:] = torch.where(
        torch.isin(torch.arange(8, NODES), data.edge_index[0, data.edge_index[1] < 8]), 1, np.nan
    )[:, None]
    assert conv.lin_r.weight.grad.isfinite().all()
    batch = first_batch(data)
    out = conv(batch.x, batch.edge_index)[:8]
    out.sum().backward()
    assert out.isfinite().all() and conv.lin_r.weight.grad.isnan().any()


def test_inference_layer_by_layer_reads_through_the_ids(conv):
    data = graph()
    hidden = torch.randn(NODES, WIDTH)
    rows, sources = [], set()
    with torch.inference_mode(), watch.auditing(lambda _, graph, *__: sources.add(graph.num_sources)):
        for batch in NeighborLoader(data, [-1], batch_size=50):
            rows.append(conv(hidden[batch.n_id], batch.edge_index)[: batch.batch_size].relu())
        out = torch.cat(rows)
    assert sources == {NODES}
    edgefuse.unpatch()
    torch.testing.assert_close(out, conv(hidden, data.edge_index).relu().detach())


def test_the_table_is_freed_with_its_data_and_the_last_batch(conv):
    data = graph()
    batch = first_batch(data)
    conv(batch.x, batch.edge_index)[:8].sum().backward()
    references = [weakref.ref(data.x.untyped_storage()), weakref.ref(batch.x.cell.expr.values)]
    del data, batch
    gc.collect()
    assert [each() for each in references] == [None, None]


def test_a_table_can_grow_in_any_way_once_its_batches_are_gone(conv):
    data = graph()
    assert not first_batch(data).x.cell.is_stored()
    with warnings.catch_warnings(action="ignore"):  # of the resizing, which torch deprecates
        torch.ones(2 * NODES, WIDTH, out=data.x)
    assert data.x.shape == (2 * NODES, WIDTH) and data.x.numpy().all()


def test_a_storage_that_the_program_holds_stays_the_tables(conv):
    data = graph(reloaded(torch.randn(NODES, WIDTH)))
    storage = data.x.untyped_storage()
    batch = first_batch(data)
    storage.fill_(0)
    assert batch.x.any() and not data.x.any()


@pytest.mark.parametrize("way", ["export", "compile"])
def test_a_batch_that_is_alive_can_be_compiled_or_exported(conv, way):
    batch = first_batch(graph())
    expected = conv(batch.x, batch.edge_index) + 0
    assert is_pending(batch.x)
    if way == "export":
        traced = torch.export.export(conv, (batch.x.clone(), batch.edge_index)).module()
    else:
        traced = torch.compile(conv, fullgraph=True, backend="eager")
    assert type(batch.x) is torch.Tensor
    torch.testing.assert_close(traced(batch.x, batch.edge_index), expected)
