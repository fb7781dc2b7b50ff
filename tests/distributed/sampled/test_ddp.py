"""Torch's own DistributedDataParallel trains under the patch as it does without."""

import contextlib
import copy
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import GraphSAGE

import edgefuse
from tests.distributed.sampled import problems
from tests.distributed.workers import on_workers


def trains(options):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo")
    edgefuse.report(reset=True)
    data = problems.graph(40_000, 64)
    torch.manual_seed(0)
    first = GraphSAGE(64, 128, 2, 3, dropout=0.5)
    seeds = torch.arange(6000).tensor_split(2)[dist.get_rank()]
    with edgefuse.patch():
        batches = list(NeighborLoader(data, [8, 8], seeds, batch_size=1000))
    found = []
    for patch in (contextlib.nullcontext, edgefuse.patch):
        model = DistributedDataParallel(copy.deepcopy(first), **options)
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
        torch.manual_seed(dist.get_rank())
        losses = []
        with patch():
            for batch in batches:
                optimiser.zero_grad()
                loss = F.cross_entropy(model(batch.x, batch.edge_index)[:1000], batch.y[:1000])
                loss.backward()
                optimiser.step()
                losses.append(loss.item())
        found.append((losses, torch.cat([each.detach().flatten() for each in model.parameters()])))
    torch.testing.assert_close(found[1], found[0], atol=1e-5, rtol=1e-4)
    layers = [each for each in edgefuse.report().layers if each.kind.startswith("SAGEConv")]
    assert [(each.calls, each.fallbacks) for each in layers] == [(3, {})] * 2, layers
    del model  # torch can deadlock if the wrapper outlives the group
    dist.destroy_process_group()
    return found[1][1].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True, "gradient_as_bucket_view": True}])
def test_it_gives_stocks_weights_on_both_workers(options):
    one, other = on_workers(2, trains, options)
    assert one == other


def runs_the_manuals_script():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    page = Path(__file__).parents[3] / "docs/sampled-jobs.md"
    exec(page.read_text().partition("```py\n")[2].partition("```")[0], namespace := {})
    return [each.tolist() for each in namespace["model"].parameters()]


@pytest.mark.slow
def test_the_manuals_script():
    one, other = on_workers(2, runs_the_manuals_script)
    assert one == other
