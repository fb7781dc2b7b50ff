import pytest
import torch

from edgefuse.machine import probe
from edgefuse.machine.figures import Figure
from tests import machines


@pytest.fixture
def machine(monkeypatch):
    """The sample profile. `machine.seconds(case)` stands in for the figures that advice would measure."""
    torch.set_num_threads(1)  # on a busy machine, waiting for a second would swamp every op
    monkeypatch.setenv("EDGEFUSE_TUNE", "0")  # as would compiling challengers, in a run of a few steps
    profile = machines.install()
    profile.seconds = lambda case: 1.0

    def figures_for(_, __, *cases):
        return [Figure.of(case.key, case.unit, case.work, [profile.seconds(case)]) for case in cases]

    monkeypatch.setattr(probe, "figures_for", figures_for)
    return profile
