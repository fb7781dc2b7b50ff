from pathlib import Path

import pytest
import torch
from torch_geometric.nn import conv

from tests.pyg import catalogue

TABLE = (Path(__file__).parents[2] / "docs/layers.md").read_text().splitlines()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", catalogue.CASES)
def test_each_layer_equals_stock_and_is_as_the_docs_say(name):
    stock, ours, report, fused = catalogue.measure(name)
    torch.testing.assert_close(ours, stock)
    assert catalogue.row(name, report, fused) in TABLE


def test_the_catalogue_is_complete():
    assert {*catalogue.CASES, *catalogue.NEED_EXTENSIONS} == set(conv.classes) - {"MessagePassing"}
    assert sum(line.endswith("| yes |") for line in TABLE) >= 35
