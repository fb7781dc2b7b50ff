import itertools
from types import SimpleNamespace

import pytest
import torch

import edgefuse
from edgefuse import Graph, attention, configure, spmm
from edgefuse.graph import block_sums
from edgefuse.graph.content import fingerprint
from edgefuse.graph.resident import Resident
from edgefuse.tuning import gpu_space
from tests.support import only_entry, oracle, random_edges

EDGES = random_edges(40, 40, 300)
SCHEDULES = ["block=64 unroll=1", "block=16 panel=32 warps=1 unroll=3", "block=32 panel=8 warps=8 unroll=4"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "op", [attention, lambda graph, *rows: spmm(graph, sum(rows).flatten(1))], ids=["attention", "spmm"]
)
def test_bits_do_not_depend_on_the_schedule_or_the_run(op, dtype):
    inputs, runs = [torch.randn(40, 2, 10).to(dtype).requires_grad_() for _ in range(3)], []
    for schedule in [*SCHEDULES, SCHEDULES[0]]:
        with configure(schedule=schedule):
            out = op(Graph(EDGES, 40), *inputs)
            runs.append([out, *torch.autograd.grad(out.square().sum(), inputs)])
    torch.testing.assert_close(runs[1:], runs[:1] * 3, rtol=0, atol=0)


def test_the_race_ends_with_the_same_bits_and_its_choice_is_stored(monkeypatch):
    monkeypatch.setattr(gpu_space, "_MIN_TIMED_WORK", 0)
    graph, x = Graph(EDGES, 40), torch.randn(40, 64)
    results = [spmm(graph, x) for _ in range(40)]
    (raced,) = only_entry().kernels
    assert raced.origin == "tuned"
    assert raced.beat
    assert all(torch.equal(out, results[0]) for out in results)
    torch.testing.assert_close(results[0], oracle(EDGES, 40, x).float())
    edgefuse.report(reset=True)
    spmm(Graph(EDGES, 40), x)
    assert [(each.origin, each.schedule) for each in only_entry().kernels] == [("stored", raced.schedule)]


def test_compiling_a_challenger_counts_against_the_budget(monkeypatch):
    monkeypatch.setattr(gpu_space, "_MIN_TIMED_WORK", 0)
    monkeypatch.setattr(gpu_space.GpuSpace, "timed", lambda self, call: (call(), 1e-3))
    monkeypatch.setattr(
        "edgefuse.tuning.race.time", SimpleNamespace(perf_counter=itertools.count(0, 3).__next__)
    )
    graph, x = Graph(EDGES, 40), torch.randn(40, 64)
    for _ in range(30):
        spmm(graph, x)
    (raced,) = only_entry().kernels
    assert (raced.origin, len(raced.beat)) == ("tuned", 1)


def test_a_hub_is_cut_and_rows_are_grouped_by_length():
    targets = torch.cat([torch.zeros(40_000, dtype=torch.long), EDGES[1] + 1])
    pieces = Resident(torch.zeros_like(targets), targets, (1, 41), 128).pieces(False)
    rows, _, lengths, _ = pieces.walk.t().tolist()
    assert lengths == sorted(lengths, reverse=True)
    assert (max(lengths), rows.count(0), sum(lengths)) == (200, 200, len(targets))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.bfloat16, torch.float64], ids=str)
def test_the_content_check_sees_a_change_a_swap_and_a_sign(dtype, monkeypatch):
    monkeypatch.setattr(block_sums, "_WORDS_AT_ONCE", block_sums._BLOCK_WORDS)
    values = (torch.arange(40_000) % 101 + 1).to(dtype)
    seen = {fingerprint(values)}
    assert fingerprint(values.repeat_interleave(2)[::2]) in seen
    for at in (0, 16_383, 16_384, 39_998):
        changed, swapped, negated = values.clone(), values.clone(), values.clone()
        changed[at] += 1
        swapped[at : at + 2] = values[at : at + 2].flip(0)
        negated[at : at + 2] *= -1
        seen |= set(map(fingerprint, (changed, swapped, negated)))
    assert len(seen) == 13


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("count", [0, 5, 1 << 14, 40_001])
def test_the_content_checks_kernel_gives_torchs_sums(dtype, count):
    pair = torch.randint(-(1 << 62), 1 << 62, (2, count + 1)).to(dtype)[:, 1:]
    for words in (list(pair), list(pair[1:])):
        assert torch.equal(block_sums._by_kernel(words), torch.stack([*map(block_sums._by_torch, words)]))
