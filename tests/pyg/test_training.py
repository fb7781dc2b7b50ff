import pytest
import torch

import edgefuse
from benchmarks.accuracy import train_gcn
from edgefuse.cli.training import datasets
from edgefuse.cli.training.model import LAYERS, Net, step
from edgefuse.graph.generators import communities


@pytest.mark.parametrize("kind", LAYERS)
def test_every_steps_loss_is_stocks_while_the_tuner_races(kind):
    data, runs = communities(1000, 20_000, 0.7, 24, 8), []
    for switch in (edgefuse.unpatch, edgefuse.patch):
        switch()
        torch.manual_seed(0)
        model = Net(LAYERS[kind], 24, 16, 8, dropout=0.5).double()
        optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
        runs.append([step(model, optimiser, data.x.double(), data.edge_index, data.y) for _ in range(20)])
    assert runs[1] == pytest.approx(runs[0], rel=1e-6)
    assert runs[1][-1] < 0.9 * runs[1][0]
    *layers, _adam = edgefuse.report().layers
    assert [(entry.accelerated, bool(entry.kernels[0].beat)) for entry in layers] == [(True, True)] * 2


@pytest.mark.slow
def test_gcn_on_cora_follows_stock_step_by_step(planetoid_root):
    data, masks = datasets.load("Cora", planetoid_root)
    stock_losses, stock_accuracy = train_gcn(data, masks, seed=0)
    with edgefuse.patch():
        losses, accuracy = train_gcn(data, masks, seed=0)
    assert losses == pytest.approx(stock_losses, abs=1e-3)
    assert accuracy == pytest.approx(stock_accuracy, abs=0.005)
    assert accuracy > 0.79
    assert [entry.accelerated for entry in edgefuse.report().layers] == [
        True
    ] * 4  # the layers, dropout and Adam
