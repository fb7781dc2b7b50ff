"""Each of PyG's conv layers on a sharded graph, against stock on the whole one."""

import copy
import warnings

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch_geometric.data import Data

import edgefuse
from edgefuse.distributed import shard
from edgefuse.distributed.tensor.sharded import CannotShard
from tests.pyg import catalogue
from tests.pyg.catalogue import EDGES, E, N, W


class Case(catalogue.Case):
    def __init__(self, name):
        super().__init__(name)
        self.shift = nn.Parameter(torch.randn(N, W) / 10)  # whose gradient is that of x

    def forward(self, data):
        def from_data(tensor):
            if tensor is EDGES:
                return data.edge_index
            return (
                data[f"edge {tensor.shape} {tensor.dtype}"]
                if type(tensor) is torch.Tensor and len(tensor) == E
                else tensor
            )

        out = self.conv(*tree_map_only(torch.Tensor, from_data, self.arguments(data.x + self.shift)))
        return ((out["a"] if isinstance(out, dict) else out) + self.shift[:, :1]).sin().mul(data.y).sum()


def outcomes(names):
    """For each, "equal" and whether it ran on our kernels; or else what went wrong."""
    torch.set_default_dtype(torch.float64)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    cases, data = (
        nn.ModuleDict({name: Case(name) for name in names}),
        Data(torch.randn(N, W), EDGES, y=torch.randn(N, 1)),
    )
    for case in cases.values():
        for tensor in tree_leaves(case.arguments(data.x)):
            if len(tensor) == E:
                data[f"edge {tensor.shape} {tensor.dtype}"] = tensor
    stock, found = copy.deepcopy(cases), {}
    losses = {name: case(data) for name, case in stock.items()}
    sum(losses.values()).backward()
    with shard(data, cases, torch.optim.SGD(cases.parameters(), lr=0.0), mesh=_mesh()) as job:
        for name, case in cases.items():
            edgefuse.report(reset=True)
            try:
                loss = job.step(case)
                torch.testing.assert_close(loss, losses[name].item())
                torch.testing.assert_close(
                    *([p.grad for p in each.parameters()] for each in (case, stock[name]))
                )
                found[name] = "equal", any(layer.accelerated for layer in edgefuse.report().layers)
            except (CannotShard, AssertionError) as error:
                found[name] = type(error).__name__, str(error)
            except Exception:
                import traceback

                found[name] = "crash", traceback.format_exc()[-1200:]
    return found


def _mesh():
    import os

    return f"{os.environ.get('WORLD_SIZE', 1)}x1"
