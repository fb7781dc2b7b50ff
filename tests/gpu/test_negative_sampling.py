"""Negative sampling for edges that are on a device."""

import random

import pytest
import torch
from torch_geometric.utils import negative_sampling

import edgefuse
from tests.support import only_entry, random_edges

EDGES = random_edges(300, 300, 2000)


@pytest.mark.parametrize("method", ["sparse", "dense"])
@pytest.mark.parametrize(
    "options", [{}, {"num_neg_samples": 7}, {"force_undirected": True}, {"num_nodes": (300, 400)}], ids=str
)
def test_the_pairs_and_the_generator_s_state_are_stocks(method, options):
    def drawn():
        random.seed(0)
        return negative_sampling(edge_index=EDGES, method=method, **options), random.random()

    stock, stocks_next = drawn()
    with edgefuse.patch():
        ours, next_draw = drawn()
    assert only_entry().accelerated
    assert ours.device == EDGES.device
    assert torch.equal(ours, stock)
    assert next_draw == stocks_next
