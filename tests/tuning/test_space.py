"""The schedule that the rule picks."""

import pytest

from edgefuse.ir.expressions import Domain, Input
from edgefuse.ir.program import Program, Task
from edgefuse.tuning.space import Space


@pytest.mark.parametrize(
    ("nodes", "degree", "width", "local", "tile"),
    [
        (132_534, 136, 8, False, 32_768),
        (20_000, 52, 32, False, 8192),
        (132_534, 136, 8, True, 0),  # its sources are in cache already
        (132_534, 20, 8, False, 0),  # too few edges in each tile
        (40_000, 136, 8, False, 0),  # all rows fit
        (10_000, 136, 128, False, 0),
    ],
)
def test_narrow_rows_that_overflow_l2_are_tiled(nodes, degree, width, local, tile):
    task = Task(
        Program("sum", Input("x", Domain.SOURCE, True), Domain.TARGET, "sum"), width, ("float32",), "float32"
    )
    assert Space(task, nodes, nodes, nodes * degree, local).rule().tile == tile
