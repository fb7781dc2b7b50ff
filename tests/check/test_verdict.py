import math

import numpy as np
import pytest
import torch

from edgefuse.check import readings, verdict
from edgefuse.check.records import Kind, Observation, Run


def run_with(kind, *errors):
    return Run([Observation(kind, "weight", step, error=error) for step, error in enumerate(errors, 1)])


@pytest.mark.parametrize(
    ("kind", "errors", "noise", "steps"),
    [
        (Kind.GRADIENT, (1e-6, 1e-5, 0), (0, 0, 0), []),
        (Kind.GRADIENT, (0, 1e-3, 1e-3), (0, 0, 1e-5), [2, 3]),
        (Kind.GRADIENT, (0, 1e-3, 1e-3), (1e-3, 0, 0), []),  # stock is as sensitive
        (Kind.GRADIENT, (0, 1e-2, 0), (0, 0, 0), []),  # a unit crossed a kink
        (Kind.GRADIENT, (0, 0.2, 0), (0, 0, 0), [2]),
        (Kind.GRADIENT, (1e-3,), (0,), [1]),
        (Kind.GRADIENT, (0, math.inf, 0), (1, 1, 1), [2]),
        (Kind.LOSS, (0, 1e-3, 0), (0, 0, 0), [2]),
    ],
)
def test_what_counts_as_a_difference(kind, errors, noise, steps):
    found = verdict.differences(Run(), run_with(kind, *errors), run_with(kind, *noise))
    assert [each.step for each in found] == steps


def test_a_sketch_keeps_distances_and_sees_any_element():
    x = torch.rand(400_000)
    changed = x.clone()
    changed[333_333] += 1
    distance = np.linalg.norm(readings.sketch(changed).values - readings.sketch(x).values)
    assert distance == pytest.approx(1, rel=1e-5)


def test_the_layout_tells_where_a_tensor_is_not_finite_and_how():
    rows = [[0, 1], [math.nan, 1], [1, math.nan], [math.inf, 1], [-math.inf, 1]]
    assert len({readings.sketch(torch.tensor(row, dtype=torch.float32)).layout for row in rows}) == len(rows)
