"""Our form of Yuen's test against SciPy's."""

import dataclasses

import numpy as np
import pytest
from scipy import stats

from edgefuse.regress.effects import ratio_of


@pytest.mark.parametrize(("counts", "trim"), [((2, 2), 0), ((5, 12), 0), ((6, 6), 0.2), ((9, 31), 0.2)])
def test_the_ratio_its_interval_and_its_p_value_are_scipys(counts, trim):
    random = np.random.default_rng(0)
    before, after = random.normal(0, 0.1, counts[0]), random.normal(0.1, 0.3, counts[1])
    test = stats.ttest_ind(after, before, equal_var=False, trim=trim)
    shift = stats.trim_mean(after, trim) - stats.trim_mean(before, trim)
    expected = (*np.exp([shift, *test.confidence_interval()]), test.pvalue)
    assert dataclasses.astuple(ratio_of(before, after)) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("count", [1, 8])
@pytest.mark.parametrize(("shift", "p"), [(0.0, 1), (0.5, 0)])
def test_values_without_any_spread(count, shift, p):
    found = ratio_of(np.zeros(count), np.full(count, shift))
    assert dataclasses.astuple(found) == pytest.approx((*[np.exp(shift)] * 3, p))
