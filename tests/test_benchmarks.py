"""The ablation suite names thresholds of the source as text, which no rename would otherwise catch."""

import pytest

from benchmarks import ablation


@pytest.mark.parametrize("name", ablation._OPTIMISATIONS)
def test_each_optimisation_can_be_turned_off(name):
    with ablation._OPTIMISATIONS[name]():
        pass
