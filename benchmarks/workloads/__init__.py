"""The cases of the workload suite: whole training steps, each written as its users write it.

A group is a module with a table of `CASES`, listed in `GROUPS`. To profile one case in your own process:

    step = CASES["link-dot"]()
    edgefuse.patch()
    loss = step()
"""

import functools
import random
from collections.abc import Callable

import torch

from benchmarks.workloads import (
    deep_recipes,
    edge_matrices,
    edge_mlps,
    geometric,
    links,
    molecules,
    other_models,
    point_clouds,
    research_code,
    sampled,
    training,
    typed,
    virtual_nodes,
)
from benchmarks.workloads.training import Step, Workload

GROUPS = {
    "links": links.CASES,
    "edge-mlps": edge_mlps.CASES,
    "deep-recipes": deep_recipes.CASES,
    "sampled": sampled.CASES,
    "typed": typed.CASES,
    "molecules": molecules.CASES,
    "virtual-nodes": virtual_nodes.CASES,
    "edge-matrices": edge_matrices.CASES,
    "other-models": other_models.CASES,
    "research-code": research_code.CASES,
    "geometric": geometric.CASES,
    "point-clouds": point_clouds.CASES,
}


def build(name: str, device: torch.device | str = "cpu") -> Workload:
    """A case's step and its model, with the same weights, data and random draws in every process."""
    training.use(torch.device(device))
    random.seed(0)  # for negative_sampling
    torch.manual_seed(0)
    return next(group[name] for group in GROUPS.values() if name in group)()


def _step(name: str) -> Step:
    return build(name)[0]


CASES: dict[str, Callable[[], Step]] = {
    name: functools.partial(_step, name) for group in GROUPS.values() for name in group
}
