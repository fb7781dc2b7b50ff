"""Runs a program once for each private name, with that name hidden from edgefuse, and prints the outcomes as JSON.

Torch itself still sees the name, as it would have moved its own uses before dropping it. Each run is a forked
child. With --cold it imports edgefuse after the name has gone, and uses every feature.
"""

import contextlib
import importlib
import inspect
import json
import os
import pkgutil
import sys
import traceback
import warnings
from types import ModuleType

import edgefuse  # before PyG, which cannot be imported otherwise on a torch without TorchScript

# isort: split
import torch
import torch.utils.checkpoint
from torch.nn import functional
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import GATConv, GCNConv, ResGatedGraphConv, SAGEConv

from edgefuse.core import internals

SOURCE = os.path.dirname(edgefuse.__file__)


class Hidden:
    """An attribute that is absent when edgefuse asks for it."""

    def __init__(self, name, below):
        self.name, self.below = name, below

    def __get__(self, instance, kind):
        if sys._getframe(1).f_code.co_filename.startswith(SOURCE):
            raise AttributeError(f"{self.name} is hidden")
        if instance is not None and self.name in getattr(instance, "__dict__", ()):
            return vars(instance)[self.name]
        if self.below is Hidden:
            raise AttributeError(self.name)
        return self.below.__get__(instance, kind) if hasattr(self.below, "__get__") else self.below

    def __set__(self, instance, value):
        vars(instance)[self.name] = value


def hide_overload(op, name):
    """An op looks up an overload anew whenever the attribute is missing."""
    look_up = type(op).__getattr__

    def refusing(self, asked):
        if self is op and asked == name and sys._getframe(1).f_code.co_filename.startswith(SOURCE):
            raise AttributeError(f"{name} is hidden")
        return look_up(self, asked)

    type(op).__getattr__ = refusing


def hide(path):
    owner_path, _, name = path.replace(":", ":.").rpartition(".")
    owner = pkgutil.resolve_name(owner_path.replace(":.", ":"))
    if isinstance(owner, ModuleType):
        owner.__class__ = type("module", (type(owner),), {})
    kind = owner if isinstance(owner, type) else type(owner)
    setattr(kind, name, Hidden(name, inspect.getattr_static(kind, name, Hidden)))
    if isinstance(owner, torch._ops.OpOverloadPacket):
        hide_overload(owner, name)
    importlib.reload(internals)
    gives_instances = internals._gives_instances
    internals._gives_instances = lambda kind, asked: asked != name and gives_instances(kind, asked)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.gated, self.last = GCNConv(16, 16), ResGatedGraphConv(16, 16), GATConv(16, 4)

    def forward(self, x, edge_index):
        x = functional.dropout(self.first(x, edge_index), 0.5, self.training)
        return self.last(self.gated(x, edge_index), edge_index)


def step():
    torch.manual_seed(0)
    model, x, edges = Model(), torch.randn(1100, 16), torch.randint(1100, (2, 3000))
    matrix = torch.sparse_coo_tensor(edges, torch.rand(3000), (1100, 1100))
    out = model(x, edges).sum() + model.first(x, matrix).sum()
    out += torch.utils.checkpoint.checkpoint(model, x, edges, use_reentrant=False).sum()
    return [out, *torch.autograd.grad(out, list(model.parameters()))]


def patched_step():
    with edgefuse.patch():
        torch.testing.assert_close(step(), STOCK, rtol=1e-3, atol=1e-2)


def ops():
    x, edges = torch.randn(50, 4, requires_grad=True), torch.randint(50, (2, 300))
    expected = torch.zeros(50, 4).index_add(0, edges[1], x[edges[0]])
    torch.testing.assert_close(edgefuse.spmm(edgefuse.Graph(edges, 50), x), expected)
    matrix = torch.sparse_coo_tensor(edges.flip(0), torch.ones(300), (50, 50))
    edgefuse.spmm(edgefuse.Graph.from_sparse(matrix), x).sum().backward()


def sampled():
    data = Data(x=torch.randn(12000, 512), edge_index=torch.randint(12000, (2, 240000)))
    model = SAGEConv(512, 512)
    with edgefuse.patch(), contextlib.suppress(ImportError):  # as PyG raises if our sampler is off
        for batch in NeighborLoader(data, [20], torch.arange(1500), batch_size=500):
            model(batch.x, batch.edge_index)[: batch.batch_size].sum().backward()


def frozen():
    model, x, edges = GCNConv(4, 4).eval(), torch.randn(50, 4), torch.randint(50, (2, 300))
    torch.testing.assert_close(edgefuse.freeze(model, x, edges)(x), model(x, edges))


def profiled():
    with edgefuse.profile():
        step()


def rematerialised():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4))
    edgefuse.rematerialise(model, "0")
    model(torch.randn(3, 4)).sum().backward()


def sharded():
    import edgefuse.distributed

    data = Data(x=torch.randn(50, 4), edge_index=torch.randint(50, (2, 300)))
    model = GCNConv(4, 4)
    with edgefuse.distributed.shard(data, model, torch.optim.SGD(model.parameters(), 0.1)) as job:
        job.step(lambda part: model(part.x, part.edge_index).square().mean())


def outcome(path, uses):
    hide(path)
    refusals = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for use in uses:
            try:
                use()
            except RuntimeError as error:
                if use is patched_step or "Upgrade edgefuse" not in str(error):
                    raise
                refusals.append(str(error))
    said = [str(warning.message) for warning in caught if "Upgrade edgefuse" in str(warning.message)]
    return {"warnings": said, "refusals": refusals}


def in_child(path, uses):
    if child := os.fork():
        return os.waitpid(child, 0)
    try:
        result = outcome(path, uses)
    except BaseException:
        result = {"crash": traceback.format_exc()}
    print(json.dumps({path: result}), flush=True)
    os._exit(0)


torch.set_num_threads(1)
STOCK = step()
if "--cold" in sys.argv:
    USES = (patched_step, ops, sampled, frozen, profiled, rematerialised, sharded)
else:
    USES = (patched_step, ops)
    patched_step(), ops()
for private in internals.NAMES:
    in_child(private.path, USES)
