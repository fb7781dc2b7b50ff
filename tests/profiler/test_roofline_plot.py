"""Every costly op has a point, no label covers another, and a stage's counts are those of its formula."""

import dataclasses
import itertools

import pytest
import torch
from matplotlib.text import Annotation, Text
from torch import nn

import edgefuse
from edgefuse.profiler import roofline_plot

pytestmark = pytest.mark.usefixtures("machine")


def test_ops_in_one_place_and_ops_without_counts_all_get_a_readable_number():
    with edgefuse.profile() as profile:
        torch.ones(64, 64) @ torch.ones(64, 64)
    product = dataclasses.replace(next(op for op in profile.ops if op.op == "mm"), share=0.03)
    copy = dataclasses.replace(product, flops=0)
    wait = dataclasses.replace(copy, bytes=0, of_roof=None, bound="loading")
    ops = (copy, wait, *[product] * 16, *[copy] * 12, dataclasses.replace(product, share=0.001))
    figure = roofline_plot.draw(dataclasses.replace(profile._findings, ops=ops))
    figure.draw_without_rendering()
    numbers = figure.findobj(Annotation)
    assert sorted(int(number.get_text()) for number in numbers) == list(range(1, 31))
    boxes = [Text.get_window_extent(text) for text in (*numbers, *figure.legends[0].get_texts())]
    assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))
    for number in numbers:
        assert number.axes.bbox.contains(*number.axes.transData.transform(number.xy))


def stage_counts(compute):
    torch.compiler.reset()  # a program that has compiled gets no lazy tensors
    with edgefuse.patch(), torch.no_grad(), edgefuse.profile() as profile:
        compute().numpy()
    (stage,) = (op for op in profile.ops if op.op == "edgefuse stage")
    assert stage.of_roof
    return stage.flops, stage.bytes


def test_a_stage_counts_each_table_and_index_once():
    nodes, edges, width = 2000, 50_000, 32
    z, (src, dst) = torch.randn(nodes, width), torch.randint(nodes, (2, edges))
    flops, moved = stage_counts(lambda: (z[src] * z[dst]).sum(1))
    assert flops == 2 * edges * width
    assert moved == z.nbytes + 2 * 4 * edges + 4 * edges


def test_a_stage_counts_its_products():
    nodes, edges, width = 2000, 50_000, 32
    z, src, linear = (
        torch.randn(nodes, width),
        torch.randint(nodes, (edges,)),
        nn.Linear(width, 16, bias=False),
    )
    other = torch.randn(edges, width)
    flops, moved = stage_counts(lambda: linear(z[src] * other))
    assert flops == edges * width * (1 + 2 * 16)
    assert moved == z.nbytes + 4 * edges + other.nbytes + linear.weight.nbytes + 4 * edges * 16


def test_a_stage_that_scatters_at_random_is_bound_by_those_rows():
    nodes, edges = 50_000, 400_000
    z, src, dst = torch.randn(nodes, 32), torch.arange(edges) // 8, torch.randint(nodes, (edges,))
    torch.compiler.reset()
    with edgefuse.patch(), torch.no_grad(), edgefuse.profile() as profile:
        torch.zeros(nodes, 32).index_add(0, dst, z[src].tanh() * 2).numpy()
    stage = max((op for op in profile.ops if op.op == "edgefuse stage"), key=lambda op: op.flops)
    assert (stage.roof, stage.bound) == ("gather", "memory")
    assert stage.working_set > z.nbytes / 2
