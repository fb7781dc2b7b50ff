"""Under one seed our batches are pyg-lib's, and so is the generator afterwards."""

import json
import sys

import pytest
import torch

import edgefuse
from tests.pyg.loaders.cases import CASES, RECORDED, digest
from tests.support import only_entry

DIGESTS = json.loads(RECORDED.read_text())


@pytest.mark.parametrize("name", CASES)
def test_the_batches_and_the_generator(name):
    edgefuse.patch()
    for threads in (1, 3):
        torch.set_num_threads(threads)
        assert digest(name) == DIGESTS[name]
    assert (only_entry().kind, only_entry().fallbacks) == ("NeighborSampler", {})


@pytest.mark.parametrize("start", ["fork", "spawn"] if sys.platform == "linux" else ["spawn"])
@pytest.mark.slow
def test_workers(start):
    """A spawned worker sees the real flags. This case is one that torch-sparse cannot sample."""
    edgefuse.patch()
    found = digest("the seeds' own times", num_workers=2, multiprocessing_context=start)
    assert found == DIGESTS["two workers"]
