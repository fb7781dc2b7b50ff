"""The report's account of the whole step. A clock that the test winds stands in for the real one."""

import inspect
import json
import threading
import time

import pytest
import torch
from torch_geometric.nn import GCNConv

import edgefuse
from edgefuse.core import call_sites, decisions, step_clock
from tests.support import random_edges


class Program:
    def __init__(self):
        self.now = 1000.0
        self.layer = decisions.Caller("layer", "layer")

    def spend(self, seconds):
        """On the caller's line, where the sampler finds it."""
        self.now += seconds
        self.stack = list(call_sites.call_stack(()))[1:]
        step_clock._clock._sample()
        return inspect.currentframe().f_back.f_lineno

    def run_layer(self, seconds):
        with decisions.calling(self.layer):
            self.now += seconds
            step_clock.kernel_seconds += seconds
            self.stack = [call_sites.CallSite("edgefuse.jit.launch", None, 1, 0)]
            step_clock._clock._sample()
        self.layer.ran("fast")


@pytest.fixture
def program(monkeypatch):
    program = Program()
    monkeypatch.setattr(step_clock, "perf_counter", lambda: program.now)
    monkeypatch.setattr(step_clock._Clock, "_sample_until_stopped", lambda self: None)
    monkeypatch.setattr(call_sites, "stack_of", lambda thread: program.stack)
    return program


def shares():
    step = edgefuse.report().step
    return pytest.approx(step.kernel_share), {line.line: pytest.approx(line.share) for line in step.lines}


def test_a_single_step_counts_to_its_end_without_what_came_before_or_compiling(program):
    edgefuse.patch()
    program.spend(50)
    program.run_layer(1)
    with step_clock.leaving_out():
        program.spend(9)
    small = program.spend(1)
    large = program.spend(8)
    assert shares() == (0.1, {large: 0.8, small: 0.1})
    report = edgefuse.report(reset=True)
    assert "10% of the step ran on our kernels" in str(report)
    assert f" 80% {__file__}:{large}  large = program.spend(8)" in str(report)
    assert json.loads(json.dumps(report.to_dict()))["step"]["lines"][0]["line"] == large
    assert edgefuse.report().step is None


def test_what_follows_a_training_loop_is_no_part_of_its_steps(program):
    edgefuse.patch()
    for _ in range(20):
        program.run_layer(1)
        line = program.spend(3)
    program.run_layer(20)
    program.spend(1000)
    assert shares() == (0.4, {line: 0.6})


def test_only_patched_blocks_count_and_each_to_its_end(program):
    for _ in range(20):
        with edgefuse.patch():
            program.run_layer(1)
            line = program.spend(3)
        program.spend(100)
    assert shares() == (0.25, {line: 0.75})


def test_the_sampler_finds_the_line_that_a_real_program_is_on():
    threads = threading.active_count(), call_sites.other_threads().keys()
    with edgefuse.patch():
        GCNConv(8, 8)(torch.ones(100, 8), random_edges(100, 100, 1000))
        for _ in range(200):
            time.sleep(0.05)
            step = edgefuse.report().step
            if any(line.source == "time.sleep(0.05)" for line in step.lines):
                break
        else:
            pytest.fail(str(step))
        assert step.kernel_share > 0
        assert (threading.active_count(), call_sites.other_threads().keys()) == threads
