"""Dynamic plans: the latency of requests that each bring a new graph, against stock, torch.compile and ONNX Runtime."""

import argparse
import contextlib
import itertools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch, Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import GCN, GINEConv, GraphSAGE, global_add_pool

import edgefuse
from benchmarks import graphs, results
from benchmarks.frozen import in_turns, onnx_runner

_REQUESTS = 16
_ELEMENTS = 20
_BOND_FEATURES = 4

Request = tuple[Tensor, ...]


class MoleculeModel(nn.Module):
    def __init__(self, width: int = 64, layers: int = 4) -> None:
        super().__init__()
        self.atoms = nn.Embedding(_ELEMENTS, width)
        networks = (
            nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, width))
            for _ in range(layers)
        )
        self.convs = nn.ModuleList(GINEConv(network, edge_dim=_BOND_FEATURES) for network in networks)
        self.head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, z: Tensor, edge_index: Tensor, edge_attr: Tensor, batch: Tensor) -> Tensor:
        x = self.atoms(z)
        for conv in self.convs:
            x = conv(x, edge_index, edge_attr).relu()
        return self.head(global_add_pool(x, batch))


def _molecule() -> Data:
    """A chain with side branches and two rings, of ogbg-molhiv's size."""
    atoms = int(torch.randint(20, 32, ()))
    later = torch.cat([torch.arange(1, atoms), torch.tensor([7, 15])])
    earlier = torch.cat([(later[:-2] - torch.randint(1, 4, (atoms - 1,))).clamp(min=0), later[-2:] - 5])
    bonds = torch.stack([earlier, later])
    return Data(
        num_nodes=atoms,
        z=torch.randint(_ELEMENTS, (atoms,)),
        edge_index=torch.cat([bonds, bonds.flip(0)], 1),
        edge_attr=torch.rand(len(later), _BOND_FEATURES).repeat(2, 1),
    )


def _molecules(count: int) -> tuple[nn.Module, list[Request]]:
    batches = (Batch.from_data_list([_molecule() for _ in range(count)]) for _ in range(_REQUESTS))
    return MoleculeModel(), [(each.z, each.edge_index, each.edge_attr, each.batch) for each in batches]


def _subgraphs(kind: type[nn.Module]) -> tuple[nn.Module, list[Request]]:
    """Fan-outs 25 and 10 from one seed."""
    data = Data(**vars(graphs.labelled("products-like")))
    seeds = (torch.bincount(data.edge_index[1]) >= 25).nonzero().view(-1)
    with edgefuse.patch():
        batches = itertools.islice(NeighborLoader(data, [25, 10], seeds, shuffle=True), _REQUESTS)
        return kind(100, 128, 2, 47), [(each.x, each.edge_index) for each in batches]


CASES: dict[str, Callable[[], tuple[nn.Module, list[Request]]]] = {
    "one molecule": lambda: _molecules(1),
    "64 molecules": lambda: _molecules(64),
    "subgraph, SAGE": lambda: _subgraphs(GraphSAGE),
    "subgraph, GCN": lambda: _subgraphs(GCN),
}


def _cycling(serve: Callable[..., Tensor], requests: list[Request]) -> Callable[[], Tensor]:
    endless = itertools.cycle(requests)
    return lambda: serve(*next(endless))


def _measure(name: str) -> dict[str, Any]:
    torch.manual_seed(0)
    torch.compiler.reset()
    model, requests = CASES[name]()
    plan = edgefuse.freeze(model.eval(), *requests[0], dynamic=True)
    contenders = {
        "stock": model,
        "torch.compile": torch.compile(model, dynamic=True),
        "ONNX Runtime": onnx_runner(model, requests[0], is_dynamic=True),
        "plan": plan,
    }
    calls: dict[str, Any] = {}
    for who, serve in contenders.items():
        if serve is not None:
            for request in requests:
                torch.testing.assert_close(serve(*request), model(*request), rtol=1e-3, atol=1e-3)
            calls[who] = (_cycling(serve, requests), contextlib.nullcontext)
    runs = in_turns(calls)
    first, edge_index, *_ = requests[0]
    alone = plan.benchmark(*requests[0])
    estimate = plan.estimate(nodes=len(first), edges=edge_index.shape[1])
    return {
        "case": name,
        "runs": runs,
        "tail": alone.p99 / alone.p50,
        "estimate": estimate.seconds / alone.p50,
    }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    peers = ("stock", "torch.compile", "ONNX Runtime")
    results.print_heading("Case", *(f"{who}, µs" for who in (*peers, "plan")), "p99 / p50", "Estimate / p50")
    cases = []
    for name in options.cases:
        cases.append(case := _measure(name))
        runs = case["runs"]
        times = (f"{runs[who]['seconds'] * 1e6:,.0f}" if who in runs else "" for who in (*peers, "plan"))
        results.print_row(name, *times, f"{case['tail']:.2f}", f"{case['estimate']:.2f}")
    print()
    for peer in peers:
        results.summarise(f"Speed-up over {peer}", results.speed_ups(cases, peer, "plan"))
    results.save(options.json, cases)


if __name__ == "__main__":
    main()
