"""Look-ups whose options change the gradient: `padding_idx`, `sparse` and `scale_grad_by_freq`."""

import pytest
import torch
from torch import nn
from torch_geometric.nn import Node2Vec

import edgefuse
from edgefuse.frontend.lazy.tensor import Lazy
from tests.support import ours_stock_and_exact

pytestmark = [pytest.mark.cpu_kernels, pytest.mark.cpu_tensors]

ROWS, IDS, WIDTH = 60, 700, 20
OPTIONS = [{"padding_idx": 3}, {"sparse": True}, {"sparse": True, "padding_idx": -2}]


def table_and_ids(dtype=torch.float32, **options):
    torch.manual_seed(0)
    table = nn.Embedding(ROWS, WIDTH, **options)
    nn.init.normal_(table.weight)  # the padding too, which forward reads as any other row
    return table.to(dtype), *torch.randint(1, ROWS - 1, (2, IDS))


@pytest.mark.parametrize("options", [*OPTIONS, {"scale_grad_by_freq": True}], ids=str)
def test_the_gradient_has_stocks_layout_rows_and_values(options, small_stages):
    gradients = []

    def results(dtype):
        table, left, right = table_and_ids(dtype, **options)
        scores = (table(left) * table(right)).sum(1)
        scores.tanh().sum().backward()
        gradients.append(table.weight.grad)
        return [scores.detach(), table.weight.grad.to_dense()]

    triples, layers = ours_stock_and_exact(results)
    for mine, theirs, true in triples:
        assert (mine - true).norm() <= 2 * (theirs - true).norm() + 2e-7 * true.norm()
    assert [layer.made_real for layer in layers] == ([{}] if options in OPTIONS else [])
    assert {each.is_sparse for each in gradients} == {"sparse" in options}
    if "sparse" in options:  # SparseAdam moves a row that is listed, even if its gradient is zero
        assert len({tuple(each.coalesce().indices()[0].tolist()) for each in gradients}) == 1


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_look_up_keeps_the_values_of_its_call(options, grad_mode, small_stages):
    table, ids, _ = table_and_ids(**options)
    expected = table(ids)
    with edgefuse.patch(), grad_mode():
        rows = table(ids)
    assert type(rows) is Lazy
    table.weight.data.zero_()
    ids.zero_()
    assert torch.equal(rows, expected)


@pytest.mark.parametrize("bad", [-1, ROWS])
def test_an_id_out_of_range_raises_torchs_error(bad, small_stages):
    table, ids, _ = table_and_ids(sparse=True)
    ids[5] = bad
    with edgefuse.patch(), pytest.raises(IndexError, match="index out of range in self"):
        table(ids)


def test_one_id_throughout(small_stages):
    table, ids, _ = table_and_ids(sparse=True)
    with edgefuse.patch():
        table(ids * 0 + 7).square().sum().backward()
    torch.testing.assert_close(table.weight.grad.to_dense()[7], 2 * IDS * table.weight[7], rtol=1e-4, atol=0)
    assert table.weight.grad.coalesce().indices().tolist() == [[7]]


def test_node2vec_trains_as_stock_does(small_stages):
    def model_and_batches():
        torch.manual_seed(0)
        with edgefuse.patch():  # which supplies the walks
            model = Node2Vec(torch.randint(300, (2, 2000)), 64, 10, 5, walks_per_node=2, sparse=True)
            return model, list(model.loader(batch_size=100))

    losses = []
    for switch in (edgefuse.unpatch, edgefuse.patch):
        edgefuse.unpatch()
        model, batches = model_and_batches()
        optimiser = torch.optim.SparseAdam(list(model.parameters()), lr=0.01)
        switch()
        for walks in batches:
            optimiser.zero_grad()
            losses.append(model.loss(*walks))
            losses[-1].backward()
            optimiser.step()
    torch.testing.assert_close(losses[3:], losses[:3], rtol=1e-4, atol=0)
    entries = [layer for layer in edgefuse.report().layers if layer.accelerated]
    assert "SparseAdam" in [layer.kind for layer in entries]
    assert any(layer.kind.startswith("gather") for layer in entries)
    assert not any(layer.made_real for layer in entries)
