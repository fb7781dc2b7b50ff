from collections import Counter

import pytest

from edgefuse.frontend.lazy import snapshots, winners
from tests.fuzz import programs

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.cpu_kernels]


@pytest.mark.parametrize("first_seed", range(0, 100, 25))
def test_random_programs_equal_stock(first_seed):
    outcomes = Counter(map(programs.compare, range(first_seed, first_seed + 25)))
    assert outcomes["fused"] >= 10, outcomes


def forget_ties(monkeypatch):
    find = winners.find

    def faulty(*arguments):
        found = find(*arguments)
        found.ties.clamp_(max=1)
        return found

    monkeypatch.setattr(winners, "find", faulty)


def forget_to_copy(monkeypatch):
    monkeypatch.setattr(snapshots, "_copy_of_data", lambda route, flat: flat)


@pytest.mark.parametrize("fault", [forget_ties, forget_to_copy])
def test_a_planted_fault_is_found(fault, monkeypatch):
    fault(monkeypatch)
    monkeypatch.setenv("EDGEFUSE_BACKEND", "reference")  # which compiles nothing
    with pytest.raises(AssertionError, match="is off by"):
        for seed in range(1000):
            programs.compare(seed)
