"""A dynamic plan serves any graph: the model's results, with the same bits alone and in any batch."""

import json
import pickle
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.numpy
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional
from torch_geometric import nn as g
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.utils import add_self_loops, degree

import edgefuse
from benchmarks.workloads import edge_mlps, links
from edgefuse.frozen import calibration, file, loads
from edgefuse.jit import launch
from edgefuse.machine.roofs import Roofs
from tests import machines
from tests.frozen.models import Composed, Gated, ready
from tests.support import python

W = 12


def molecule(nodes, edges):
    return Data(
        x=torch.randn(nodes, W),
        edge_index=torch.randint(max(nodes, 1), (2, edges)),
        edge_attr=torch.randn(edges, 3),
        z=torch.randint(5, (nodes, 2)),
        y=torch.randn(1),
    )


def batch_of(*sizes):
    return Batch.from_data_list([molecule(*each) for each in sizes])


def mlp(inputs):
    return nn.Sequential(nn.Linear(inputs, 9), nn.BatchNorm1d(9), nn.ReLU(), nn.Linear(9, W))


class Net(Composed):
    def forward(self, data):
        return self.function(self, data)


class Tutorial(g.MessagePassing):
    """GCN, as PyG's documentation builds it."""

    def forward(self, x, edge_index):
        edge_index, _ = add_self_loops(edge_index, num_nodes=x.size(0))
        scale = degree(edge_index[1], x.size(0), dtype=x.dtype).pow(-0.5)
        scale[scale == float("inf")] = 0
        return self.propagate(edge_index, x=x, norm=scale[edge_index[0]] * scale[edge_index[1]])

    def message(self, x_j, norm):
        return norm.view(-1, 1) * x_j


def layer(conv, *more):
    def body(self, data):
        weight = {"edge_attr": data.edge_attr, "weight": data.edge_attr[:, 0].abs()}
        return self.conv(data.x, data.edge_index, *map(weight.get, more))

    return lambda: Net(body, conv=conv())


def virtual_node(self, data):
    x = sum(self.atoms[at](data.z[:, at]) for at in range(2))
    state = self.start(torch.zeros(data.num_graphs, dtype=torch.long))
    x = self.conv(x + state[data.batch], data.edge_index, data.edge_attr)
    return self.head(g.global_add_pool(x, data.batch, data.num_graphs) + state)


def pools(self, data):
    x = self.conv(data.x, data.edge_index)
    return x, {pool.__name__: pool(x, data.batch) for pool in (g.global_mean_pool, g.global_max_pool)}


def by_indexing(self, data):
    source, target = data.edge_index.flip(0)
    kept = data.edge_attr[:, 0] > 0
    messages = self.lin(torch.cat([data.x[source], data.x[target], data.edge_attr], 1)).tanh()
    return data.x.index_add(0, target[kept], messages[kept], alpha=0.5), data.x[data.edge_index].sum(0)


DEGREES = torch.tensor([1, 4, 9, 3])
MODELS = {
    "gcn": layer(lambda: g.GCN(W, 8, 2, 5, norm="batch")),
    "weighted gcn": layer(lambda: g.GCNConv(W, 5, improved=True), "weight"),
    "tutorial": layer(Tutorial),
    "sage": layer(lambda: g.GraphSAGE(W, 20, 2, 3, jk="cat")),
    "sage max": layer(lambda: g.SAGEConv(W, 5, ["max", "mean"], normalize=True)),
    "gat": layer(lambda: g.GAT(W, 8, 2, heads=2)),
    "gat with edges": layer(lambda: g.GATv2Conv(W, 4, heads=2, edge_dim=3), "edge_attr"),
    "transformer": layer(lambda: g.TransformerConv(W, 4, heads=2, edge_dim=3), "edge_attr"),
    "gine": layer(lambda: g.GINEConv(mlp(W), edge_dim=3), "edge_attr"),
    "edge conv": layer(lambda: g.EdgeConv(mlp(2 * W))),
    "gated": layer(lambda: g.ResGatedGraphConv(W, 7)),
    "own layer": layer(Gated),
    "appnp": layer(lambda: g.APPNP(2, 0.1)),
    "tag": layer(lambda: g.TAGConv(W, 4)),
    "pna": layer(
        lambda: g.PNAConv(W, 4, ["mean", "std", "min"], ["identity", "amplification"], DEGREES, towers=2)
    ),
    "mesh": lambda: Net(
        lambda self, data: self.block(data.x, data.edge_index, data.edge_attr.repeat(1, 4)),
        block=edge_mlps.IndexedMeshBlock(W),
    ),
    "pools": lambda: Net(pools, conv=g.GINConv(mlp(W))),
    "virtual node": lambda: Net(
        virtual_node,
        atoms=nn.ModuleList(nn.Embedding(5, W) for _ in range(2)),
        start=nn.Embedding(1, W),
        conv=g.GINEConv(mlp(W), edge_dim=3),
        head=nn.Linear(W, 1),
    ),
    "indexing": lambda: Net(by_indexing, lin=nn.Linear(2 * W + 3, W)),
    "ids": lambda: Net(
        lambda self, data: torch.cat(
            [self.table(data.z + 1).sum(1), functional.one_hot(data.z[:, 0], 5).float()], 1
        ),
        table=nn.Embedding(6, 4),
    ),
    "graph norm": lambda: Net(lambda self, data: self.norm(data.x, data.batch), norm=g.GraphNorm(W)),
}


def leaves(out):
    return list(torch.utils._pytree.tree_leaves(out))


@pytest.mark.parametrize("name", MODELS)
def test_any_request_gives_the_models_result_and_each_graph_has_its_own_bits(name):
    model = ready(MODELS[name]())
    plan = pickle.loads(pickle.dumps(edgefuse.freeze(model, batch_of((9, 20)), dynamic=True)))
    for request in (
        batch_of((1, 0)),
        batch_of((700, 3000), (2, 1), (40, 0), (33, 90)),
        batch_of((5, 5), (7, 7)),
    ):
        torch.testing.assert_close(plan(request), model(request), rtol=1e-4, atol=1e-4)
    graphs = [molecule(30, 100), molecule(600, 2500), molecule(3, 4)]
    together = leaves(plan(Batch.from_data_list(graphs)))
    torch.set_num_threads(3)
    alone = zip(*(leaves(plan(each)) for each in graphs), strict=True)
    assert all(map(torch.equal, together, map(torch.cat, alone)))


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.atoms = nn.Embedding(5, W)
        self.conv = g.GCNConv(W, W)

    def forward(self, z, edge_index, batch, scale=1.0):
        x = self.conv(self.atoms(z[:, 0]), edge_index) * scale
        return {"nodes": x, "graphs": g.global_add_pool(x, batch)}


@pytest.fixture(scope="module")
def frozen():
    model, sample = Classifier().eval(), batch_of((9, 20), (4, 6))
    return model, edgefuse.freeze(model, sample.z, sample.edge_index, sample.batch, scale=2.0, dynamic=True)


def test_tensors_by_position_or_name_or_a_data_object(frozen):
    model, plan = frozen
    batch = batch_of((20, 50), (3, 2), (8, 9))
    expected = model(batch.z, batch.edge_index, batch.batch, 2.0)
    strided = batch.edge_index.t().contiguous().int().t()
    for out in (
        plan(batch),
        plan(batch.z, batch.edge_index, batch.batch),
        plan(batch.z, batch=batch.batch, edge_index=strided),
    ):
        torch.testing.assert_close(out, expected)
    assert plan(molecule(4, 3))["graphs"].shape == (1, W)
    assert [each.shape for each in plan(molecule(0, 0)).values()] == [(0, W), (0, W)]
    assert "z [nodes, 2], edge_index [2, edges], batch [nodes] to [nodes, 12], [graphs, 12]" in str(plan)


def changed(batch, name, at, value):
    batch = batch.clone()
    batch[name][at] = value
    return batch


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda b: [changed(b, "edge_index", (0, 3), 9)],
            "entry 3 of an index from edge_index is 9, but .* has 9 rows",
        ),
        (lambda b: [changed(b, "edge_index", (1, 0), -1)], "from edge_index is -1"),
        (lambda b: [changed(b, "edge_index", (1, 0), 1 << 40)], f"edge_index holds {1 << 40} in entry 0"),
        (lambda b: [changed(b, "z", (2, 0), 5)], "from z is 5, but Classifier.atoms has 5 rows"),
        (lambda b: [changed(b, "batch", 0, -2)], "from batch is -2"),
        (lambda b: [b.z, b.edge_index, b.batch[1:]], "batch has 8 rows, but z has 9"),
        (lambda b: [b.z[:, 0], b.edge_index, b.batch], r"z must have shape \[rows, 2\], but has \[9\]"),
        (lambda b: [b.z, b.edge_index.t(), b.batch], r"edge_index must have shape \[2, edges\]"),
        (lambda b: [b.z, b.edge_index.float(), b.batch], "edge_index must be integers on the CPU"),
        (lambda b: [b.z, b.edge_index.numpy(), b.batch], "must be a dense tensor, but is ndarray"),
        (lambda b: [b.z, b.edge_index], "the plan needs batch"),
        (lambda b: [b.z, b.edge_index, b.batch, 2.0], "the plan takes z, edge_index, batch"),
    ],
)
def test_a_bad_request_names_the_cause_and_the_next_one_works(frozen, change, message):
    plan, batch = frozen[1], batch_of((5, 8), (4, 6))
    before = plan(batch)
    with pytest.raises((TypeError, ValueError), match=message):
        plan(*change(batch))
    assert all(map(torch.equal, plan(batch).values(), before.values()))


def test_memory_grows_to_the_largest_request_and_a_limit_refuses_absurd_ones(frozen):
    plan = pickle.loads(pickle.dumps(frozen[1]))
    small, large = batch_of((5, 8)), batch_of((3000, 9000), *[(1, 0)] * 50)
    sizes = [plan(each) and plan.nbytes for each in (small, large, small, large)]
    assert sizes[0] < sizes[1] == sizes[2] == sizes[3] < 2_000_000
    plan.max_bytes = sizes[1] // 2
    for request in (large, changed(small, "batch", 4, 16_000_000)):
        with pytest.raises(ValueError, match="the request needs .* but the plan's max_bytes allows"):
            plan(request)
    assert plan(small) and plan.nbytes == sizes[0]


def test_a_request_is_one_launch_and_several_threads_may_call(frozen, monkeypatch):
    plan = frozen[1]
    requests = [batch_of((10 * at + 1, 30 * at), (2, 2)) for at in range(12)]
    expected = [plan(each)["graphs"] for each in requests]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(lambda each: plan(each)["graphs"], requests * 9), expected * 9))
    launches, stock = [], launch.Kernel.launch_in_order
    plan(requests[3])
    monkeypatch.setattr(launch.Kernel, "launch_in_order", lambda *args: launches.append(None) or stock(*args))
    plan(requests[3])
    assert len(launches) == 1


def test_a_typed_graph_in_dictionaries_or_a_data_object():
    def typed(users, items, edges):
        data = HeteroData(user={"x": torch.randn(users, W)}, item={"x": torch.randn(items, W)})
        for source, target, count in (("user", "item", edges), ("item", "user", users)):
            ends = [torch.randint(data[each].num_nodes, (count,)) for each in (source, target)]
            data[source, "to", target].edge_index = torch.stack(ends)
        return data

    sample, request = typed(20, 20, 20), typed(7, 300, 900)
    model = ready(g.to_hetero(g.GraphSAGE(W, 8, 2), sample.metadata()))
    expected = model(request.x_dict, request.edge_index_dict)
    plan = edgefuse.freeze(model, sample.x_dict, sample.edge_index_dict, dynamic=True)
    whole = edgefuse.freeze(lambda data: model(data.x_dict, data.edge_index_dict), sample, dynamic=True)
    for out in (plan(request.x_dict, request.edge_index_dict), plan(request), whole(request)):
        torch.testing.assert_close(out, expected)


def test_links_between_other_nodes_and_a_sampled_batchs_seeds():
    model = ready(links.LinkPredictor(W, 8, links.MLPDecoder))
    sample, request = molecule(20, 50), molecule(90, 300)
    plan = edgefuse.freeze(model, sample.x, sample.edge_index, sample.edge_index, dynamic=True)
    given = (request.x, request.edge_index, torch.randint(90, (2, 7)))
    torch.testing.assert_close(plan(*given), model(*given))

    seeds = ready(
        Net(lambda self, data: self.conv(data.x, data.edge_index)[: data.batch_size], conv=g.SAGEConv(W, 3))
    )
    sample.batch_size, request.batch_size = 4, 11
    torch.testing.assert_close(edgefuse.freeze(seeds, sample, dynamic=True)(request), seeds(request))


def test_features_of_each_graph_and_a_mean_over_all_nodes():
    def model(x, batch, u):
        return g.global_add_pool(x, batch) + u, x - x.mean(0)

    plan = edgefuse.freeze(
        model, torch.randn(5, W), torch.zeros(5, dtype=torch.long), torch.randn(1, W), dynamic=True
    )
    given = (torch.randn(30, W), torch.arange(30) // 10, torch.randn(3, W))
    torch.testing.assert_close(plan(*given), model(*given))
    with pytest.raises(ValueError, match="batch goes up to 2, so u must have 3 rows, but has 2"):
        plan(*given[:2], given[2][:2])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda _, data: data.x / len(data.x) ** 0.5, "div in Net: it depends on the number of nodes"),
        (lambda _, data: data.x[-1:] * 2, "depends on the number of nodes"),
        (
            lambda _, data: data.x * torch.linspace(0, 1, len(data.x))[:, None],
            "a value of its own for each row",
        ),
        (lambda _, data: data.x[data.x[:, 0].abs().clamp(max=1).long()], "its result is torch.int64"),
        (lambda _, data: data.x * data.z.bool().sum(1, keepdim=True), "its result is torch.bool"),
        (lambda _, data: data.x * data.charge, "the Data's charge is not a tensor with rows"),
        (lambda _, data: data.x / getattr(data, "charge", 1.0), "the Data's charge is not a tensor"),
        (lambda _, data: data.x * (2 if data.z.max() > 7 else 3), "may serve only as a number of rows"),
        (lambda _, data: data.x * (2 if int(data.z.max()) > 1 else 3), "may branch on a number of rows"),
        (lambda _, data: data.x[:5000] * 2, "on a large graph"),
        (lambda _, data: data.x / min(len(data.x), 5), "on a graph of one node"),
        (lambda _, data: (data.edge_index[0] * len(data.x)).float(), "mul in Net: its result is torch.int64"),
        (lambda _, data: data.x * data.z[0, 0].item(), "reads the values"),
        (lambda _, data: data.x.argmax(1), "argmax in Net"),
    ],
)
def test_what_would_be_wrong_on_another_graph_is_refused(body, message):
    sample = molecule(9, 20)
    sample.charge = 2
    with pytest.raises(ValueError, match=message):
        edgefuse.freeze(Net(body).eval(), sample, dynamic=True)


def test_a_plan_from_one_graph_serves_a_batch_and_refuses_what_it_would_ignore():
    def body(self, data):
        x = self.conv(data.x, data.edge_index, data.edge_weight)
        state = self.start(torch.zeros(data.batch[-1].item() + 1, dtype=torch.long))
        return (g.global_add_pool(x, data.batch) + state).squeeze()

    def pooling(data):
        return g.global_add_pool(data.x, data.batch)

    model = Net(body, conv=g.GCNConv(W, 3), start=nn.Embedding(1, 3)).eval()
    sample, batch = molecule(9, 20), batch_of((4, 6), (5, 8))
    sample.y, sample.name = torch.tensor(1), "ethanol"
    torch.testing.assert_close(edgefuse.freeze(pooling, sample, dynamic=True)(batch), pooling(batch))
    plan = edgefuse.freeze(model, sample, dynamic=True)
    torch.testing.assert_close(plan(batch), model(batch))
    with pytest.raises(ValueError, match="must end with its largest entry"):
        plan(changed(batch, "batch", -1, 0))
    batch.edge_weight = torch.rand(14)
    with pytest.raises(ValueError, match="data has 'edge_weight', which the sample at freeze did not"):
        plan(batch)


def test_a_mask_and_an_index_are_not_taken_for_each_other():
    x, index, mask = torch.randn(6, W), torch.tensor([4, 0, 1, 1, 2, 3]), torch.arange(6) > 2
    for frozen_with, other, message in ((index, mask, "must be integers"), (mask, index, "must be a mask")):
        plan = edgefuse.freeze(lambda x, rows: x[rows] * 2, x, frozen_with, dynamic=True)
        assert torch.equal(plan(x, frozen_with), x[frozen_with] * 2)
        with pytest.raises(TypeError, match=message):
            plan(x, other)


def test_a_cached_layer_is_refused_before_it_keeps_the_example():
    conv, sample = g.GCNConv(W, 3, cached=True).eval(), molecule(9, 20)
    with pytest.raises(ValueError, match="GCNConv has cached=True"):
        edgefuse.freeze(conv, sample.x, sample.edge_index, dynamic=True)


def test_a_saved_plan_serves_without_pyg(frozen, tmp_path):
    plan, batch = frozen[1], batch_of((5, 8), (4, 6))
    plan.save(tmp_path / "plan")
    given = {name: batch[name].tolist() for name in ("z", "edge_index", "batch")}
    script = f"""
import sys
sys.modules["torch_geometric"] = None
import edgefuse, torch
given = {{name: torch.tensor(values) for name, values in {given}.items()}}
print(edgefuse.load_plan({str(tmp_path / "plan")!r})(**given)["graphs"].tolist())
"""
    assert json.loads(python("-c", script).stdout) == plan(batch)["graphs"].tolist()


@pytest.mark.slow
def test_the_example_serves_from_a_file(tmp_path):
    script = Path(__file__).parents[2] / "examples/serve_molecules.py"
    runpy.run_path(str(script))["freeze"](tmp_path / "plan")
    requests = [
        {"atoms": [6, 8], "bonds": [[0, 1]]},
        {"atoms": [6], "bonds": [[0, 1]]},
        {"atoms": [8], "bonds": []},
    ]
    served = python(script, "serve", tmp_path / "plan", input="\n".join(map(json.dumps, requests)))
    good, bad, single = map(json.loads, served.stdout.splitlines())
    assert len(good["embedding"]) == len(single["embedding"]) == 64 and "edge_index is 1" in bad["error"]


def test_a_plan_of_version_2_gives_its_bits():
    folder = Path(__file__).parent / "version_2"
    given = safetensors.torch.load_file(folder / "request.safetensors")
    expected = {name: given.pop(name) for name in ("nodes", "graphs")}
    torch.testing.assert_close(
        edgefuse.load_plan(folder / "plan.safetensors")(**given), expected, rtol=0, atol=0
    )
    share = file.from_bytes((folder / "worker-1-of-2.safetensors").read_bytes())
    assert (share.worker, share.workers, len(share.routes)) == (1, 2, 2)


def test_the_estimate_grows_with_the_request(frozen, monkeypatch, tmp_path):
    prices = calibration.Prices(
        Roofs(machines.install()), dict.fromkeys(loads.UNITS, 1e-9), (0.9, 1.1), False
    )
    monkeypatch.setattr(calibration, "prices", lambda: prices)
    torch.set_num_threads(1)
    small, large, dense = (
        frozen[1].estimate(nodes=nodes, edges=edges).seconds
        for nodes, edges in ((100, 200), (10_000, 20_000), (100, 20_000))
    )
    assert 50 * small < large < 150 * small and small < dense < large
    frozen[1].timeline(tmp_path / "timeline.png", nodes=100)
    assert (tmp_path / "timeline.png").read_bytes().startswith(b"\x89PNG")


def test_no_number_in_a_file_can_change_so_that_a_kernel_reads_out_of_bounds(frozen):
    """Each changed file is refused, or gives a plan that runs or refuses the request. A crash would end the tests."""
    data = file.to_bytes(frozen[1]._graph)
    metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
    arrays, body = safetensors.numpy.load(data), json.loads(metadata["plan"])
    sizes = frozen[1]._graph.dynamic_sizes

    def numbers(tree):
        for key, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from (
                [(tree, key)] if type(part) is int else numbers(part) if isinstance(part, dict | list) else ()
            )

    opened = 0
    for holder, key in list(numbers(body)):
        old = holder[key]
        for holder[key] in {old + 1, 0, *(sizes if old in sizes else ())} - {old}:
            text = json.dumps(body)
            try:
                graph = file.from_bytes(
                    safetensors.numpy.save(
                        arrays, metadata | {"plan": text, "sha256": file._digest(text, arrays)}
                    )
                )
            except ValueError:
                continue
            opened += 1
            try:
                type(frozen[1])(graph)(batch_of((50, 3000), (400, 6)))
            except (TypeError, ValueError):
                continue
        holder[key] = old
    assert 0 < opened < len(list(numbers(body))) // 3
