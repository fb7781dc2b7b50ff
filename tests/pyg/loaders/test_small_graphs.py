"""DataLoader's batches against those of the installed PyG."""

import copy
import pickle
import warnings

import pytest
import torch
from torch.utils.data import Subset
from torch_geometric.data import Batch, Data, HeteroData, InMemoryDataset
from torch_geometric.loader import DataLoader

import edgefuse
from tests.support import only_entry

pytestmark = pytest.mark.cpu_tensors

FROM_STORAGE = "cuts whole batches"
FROM_ITEMS = "joins each attribute"


def molecule(number, **more):
    """Some have no edges, and some no nodes."""
    nodes = number % 7
    edges = number % 4 * nodes
    return Data(
        x=torch.randint(9, (nodes, 3)),
        edge_index=torch.randint(max(nodes, 1), (2, edges)),
        edge_attr=torch.randn(edges, 2, 2).bfloat16(),
        y=number / 2,
        face=torch.randint(max(nodes, 1), (3, nodes), dtype=torch.int32),
        root_index=torch.tensor([0]),
        energy=torch.randn((), dtype=torch.float64),
        mask=torch.rand(nodes) < 0.5,
        name=f"molecule {number}",
        **more,
    )


def molecules(**more):
    return [molecule(number, **more) for number in range(23)]


class Stored(InMemoryDataset):
    def __init__(self, graphs, transform=None):
        super().__init__(transform=transform)
        self.data, self.slices = self.collate(graphs)


class OwnGet(Stored):
    def get(self, idx):
        return super().get(len(self) - 1 - idx)


class OwnShift(Data):
    def __inc__(self, key, value, *args, **kwargs):
        return 100 if key == "edge_index" else 0


def contents(value):
    if isinstance(value, Data | HeteroData):
        stores = [
            sorted(item for item in vars(store).items() if item[0] != "_parent") for store in value.stores
        ]
        return type(value), [contents(dict(store)) for store in stores]
    if isinstance(value, dict):
        return [(key, contents(each)) for key, each in value.items()]
    if isinstance(value, torch.Tensor):
        strides = value.stride() if value.numel() else None
        return value.dtype, value.shape, strides, value.untyped_storage().resizable(), value.tolist()
    return value


def epoch(dataset, **options):
    torch.manual_seed(3)
    return [*DataLoader(dataset, **{"batch_size": 11, "shuffle": True} | options), torch.rand(1)]


def assert_same_batches(dataset, **options):
    """The last batch has one graph. Returns the loader's entry in the report."""
    stock = epoch(copy.deepcopy(dataset), **options)
    with edgefuse.patch():
        ours = epoch(dataset, **options)
    assert list(map(contents, ours)) == list(map(contents, stock))
    return only_entry()


def assert_ran(entry, method):
    assert entry.method.startswith(method) and not entry.fallbacks, entry


OPTIONS = [
    {},
    {"follow_batch": ["x", "edge_attr", "name"], "exclude_keys": ["y", "face"]},
    {"exclude_keys": ["x"]},
]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("more", [{}, {"num_nodes": 9}])
def test_batches_are_stocks(more, options):
    graphs = molecules(**more)
    assert_ran(assert_same_batches(Stored(graphs), **options), FROM_STORAGE)
    edgefuse.report(reset=True)
    assert_ran(assert_same_batches(graphs, **options), FROM_ITEMS)


@pytest.mark.parametrize(
    "part",
    [
        lambda whole: whole.shuffle()[3:],
        lambda whole: whole[[5, 5, 1]],
        lambda whole: Subset(whole[2:], [7, 0, -1]),
    ],
)
def test_parts_of_a_dataset(part):
    assert_ran(assert_same_batches(part(Stored(molecules()))), FROM_STORAGE)


def test_a_batch_can_be_taken_apart_pickled_and_changed():
    dataset = Stored(molecules(num_nodes=9))
    expected = list(map(contents, Batch.from_data_list(list(copy.deepcopy(dataset))).to_data_list()))
    with edgefuse.patch():
        for _ in range(2):
            (batch,) = DataLoader(dataset, len(dataset))
            assert list(map(contents, batch.to_data_list())) == expected
            assert batch[4].name == pickle.loads(pickle.dumps(batch))[4].name == "molecule 4"
            batch.x.zero_()
            batch.added = 1
    assert_ran(only_entry(), FROM_STORAGE)


def jitter(graph):
    graph.x = graph.x + torch.rand(1)
    return graph


@pytest.mark.parametrize(
    ("dataset", "why"),
    [(lambda: Stored(molecules(), jitter), "a transform"), (lambda: OwnGet(molecules()), "its own get")],
)
def test_a_dataset_with_code_of_its_own_is_read_graph_by_graph(dataset, why):
    entry = assert_same_batches(dataset())
    assert_ran(entry, FROM_ITEMS)
    assert why in entry.method


def typed(number):
    graph = HeteroData()
    graph["atom"].x = torch.randn(number + 1, 2)
    return graph


@pytest.mark.parametrize(
    ("graph", "why"),
    [
        (lambda number: OwnShift(**molecule(number).to_dict()), "class Data"),
        (typed, "class Data"),
        (lambda number: molecule(number, sub_batch=torch.tensor([0, 1])), "rules of its own"),
        (lambda number: molecule(number, parts={"a": torch.ones(number)}), "parts"),
        (lambda number: molecule(number, float_index=torch.ones(2)), "like an index"),
        (lambda number: Data(node_kind=torch.ones(number)), "neither num_nodes"),
    ],
)
@pytest.mark.parametrize("container", [list, Stored])
def test_unusual_graphs_are_left_to_stock(container, graph, why):
    entry = assert_same_batches(container([graph(number) for number in range(5)]))
    assert not entry.accelerated and why in str(entry.fallbacks)


def test_graphs_that_do_not_fit_get_stocks_errors():
    with edgefuse.patch():
        with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
            epoch([Data(torch.ones(2, width)) for width in (2, 3)])
        with pytest.raises(KeyError):
            epoch([Data(torch.ones(2, 2), y=1), Data(torch.ones(2, 2))], shuffle=False)
        with pytest.raises(IndexError):
            epoch(Stored(molecules()), shuffle=False, sampler=[0, 23])


def write_in_place(dataset):
    dataset[3].x.add_(1)


def reshape_in_place(dataset):
    dataset[3].edge_index.t_().resize_(2, 1)


def change_the_cache(dataset):
    dataset[3]
    dataset._data_list[3].y = torch.tensor([-1.0])


def replace_behind_the_cache(dataset):
    dataset._data.y = dataset._data.y + 1


def replace_and_clear_the_cache(dataset):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dataset.data.y = dataset.data.y + 1


@pytest.mark.parametrize(
    ("change", "method"),
    [
        (list, FROM_STORAGE),
        (write_in_place, FROM_STORAGE),
        (reshape_in_place, FROM_ITEMS),
        (change_the_cache, FROM_ITEMS),
        (replace_behind_the_cache, FROM_ITEMS),
        (replace_and_clear_the_cache, FROM_STORAGE),
    ],
)
def test_changes_between_epochs_show_as_in_stock(change, method):
    def run(dataset):
        next(iter(DataLoader(dataset, 9)))
        change(dataset)
        return list(map(contents, epoch(dataset, batch_size=23)))

    graphs = molecules()
    stock = run(Stored(graphs))
    with edgefuse.patch():
        assert run(Stored(graphs)) == stock
    assert_ran(only_entry(), method)


def test_a_replaced_collation_runs(monkeypatch):
    monkeypatch.setattr(Batch, "from_data_list", lambda graphs, **_: len(graphs))
    with edgefuse.patch():
        assert list(DataLoader(Stored(molecules()), 20)) == [20, 3]
    assert "was replaced" in str(only_entry().fallbacks)


@pytest.mark.slow
def test_workers_give_the_same_batches():
    dataset = Stored(molecules())
    stock = epoch(dataset, num_workers=1)
    with edgefuse.patch():
        ours = epoch(dataset, num_workers=1)
    for mine, theirs in zip(ours[:-1], stock[:-1], strict=True):
        assert mine.name == theirs.name and torch.equal(mine.edge_index, theirs.edge_index)
