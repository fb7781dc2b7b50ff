"""Random programs around a random message, run on stock PyG and under the patch.

`python -m tests.fuzz.programs COUNT [FIRST_SEED]` runs them until COUNT have been compared.
"""

import contextlib
import functools
import itertools
import os
import random
import sys
import warnings
from collections import Counter

import torch
from torch.utils.checkpoint import checkpoint
from torch_geometric.nn import MessagePassing

import edgefuse
from edgefuse.jit import residency
from tests.fuzz.messages import WIDTHS, Message
from tests.support import stages_at_any_size

AGGREGATIONS = (
    *["sum", "max"] * 3,
    *("min", "min", "mean", "var", "softmax", ("mean", "max"), ("min", "max", "sum")),
)
WITHOUT_GRADIENTS = ("no_grad", "inference_mode")
MODES = (
    *["backward"] * 5,
    *("backward outside", "second order", "checkpoint", "checkpoint, backward outside", "hooks"),
    *("parameters only", *WITHOUT_GRADIENTS),
)
LAYOUTS = {
    "contiguous": lambda make, rows, width: make(rows, width),
    "column-major": lambda make, rows, width: make(width, rows).t(),
    "some columns": lambda make, rows, width: make(rows, width + 3)[:, 2:-1],
    "every other row": lambda make, rows, width: make(2 * rows, width)[::2],
    "part of a buffer": lambda make, rows, width: make(3, rows, width)[1],
    "one row": lambda make, rows, width: make(1, width).expand(rows, width),
}
TOLERANCES = {torch.float32: 2e-4, torch.float64: 1e-9}  # of the largest value in a result
DRAWS, NUDGES = 3, 12


class Layer(MessagePassing):
    def forward(self, x, edge_index, edge, weight, function, second_graph):
        self.function = function
        out = self.propagate(edge_index, x=x, edge=edge, weight=weight)
        if second_graph is not None:
            out = torch.cat([out, self.propagate(second_graph(), x=x, edge=edge, weight=weight)], 1)
        return out

    def message(self, x_i, x_j, edge, weight, index, size_i):
        return self.function([weight.view(-1, 1), edge, x_i, x_j], index, size_i)


@functools.cache  # PyG reads the layer's source each time that it makes one
def layer(aggregation, flow):
    return Layer(list(aggregation) if isinstance(aggregation, tuple) else aggregation, flow=flow)


class Run:
    """One run of the program with this seed. `draw` picks other values, and `nudge` moves them by a few bits."""

    def __init__(self, seed, draw=0, nudge=0):
        self.seed, self.random = seed, random.Random(seed)
        self.dtype = self.random.choice([torch.float32] * 3 + [torch.float64])
        self.mode, self.aggregation = self.random.choice(MODES), self.random.choice(AGGREGATIONS)
        self.values = torch.Generator().manual_seed(seed * DRAWS + draw)
        self.nudges = torch.Generator().manual_seed(nudge) if nudge else None
        self.leaves, self.data, self.trace = [], [], [self.mode, self.aggregation, self.dtype]

    def tensor(self, *shape, learned=True):
        values = torch.randn(shape, generator=self.values, dtype=self.dtype)
        if self.nudges:
            values *= 1 + 8 * torch.finfo(self.dtype).eps * torch.randn(shape, generator=self.nudges).to(
                values
            )
        (self.leaves if learned else self.data).append(values)
        return values.requires_grad_(learned)

    def table(self, rows, width):
        layout = self.random.choice([*["contiguous"] * 4, *LAYOUTS])
        learned = self.random.random() < 0.6 and self.mode != "parameters only"
        self.trace.append((layout, rows, width, learned))
        return LAYOUTS[layout](lambda *shape: self.tensor(*shape, learned=learned), rows, width)

    def graph(self, sources, targets, count):
        ends = [torch.randint(nodes, (count,), generator=self.values) for nodes in (sources, targets - 1)]
        edge_index = torch.stack(ends)
        edge_index[:, -1] = edge_index[:, 0]  # a duplicate, which ties
        return edge_index

    def scribble(self):
        """Overwrites part of the data, where autograd can or cannot see it."""
        for values in self.data:
            if self.writes_unseen:
                values.numpy()[:1] *= -1
            else:
                values[-1:] += 1

    def second_graph(self, edge_index, other):
        """A function that gives the graph of a second `propagate`, or None."""
        # With gradients, stock's own backward would read the refilled buffer.
        refills = ["torch", "numpy", "numpy, targets only"] * 3 if self.mode in WITHOUT_GRADIENTS else []
        how = self.random.choice([None] * 12 + ["another tensor", *refills])
        self.trace.append(("second graph", how))

        def refilled():
            rows = slice(int(how == "numpy, targets only"), 2)
            if how == "torch":
                edge_index.copy_(other)
            else:
                edge_index.numpy()[rows] = other.numpy()[rows]
            return edge_index

        return how and (refilled if how in refills else lambda: other)

    def forward_function(self):
        choice, width = self.random.choice, self.random.choice(WIDTHS)
        sources, count = choice([6, 16, 25]), choice([16, 40, 90, 90])
        targets = choice([sources] * 3 + [9, 30])
        x = self.table(sources, width)
        x = x if targets == sources else (x, self.table(targets, choice([width, 8])))
        edge, weight = self.table(count, choice([width, width, 3, 16])), self.table(count, 1)[:, 0]
        edge_index, other = self.graph(sources, targets, count), self.graph(sources, targets, count)
        if self.random.random() < 0.3:
            edge_index = edge_index[:, edge_index[1].argsort(stable=True)]
        if self.random.random() < 0.2:
            edge_index = edge_index.t().contiguous().t()
        flow = choice(["source_to_target"] * 4 + ["target_to_source"] * (targets == sources))
        self.writes_unseen, parameters = choice([False, True]), {}
        is_recomputed = "checkpoint" in self.mode
        second_graph = self.second_graph(edge_index, other)

        def forward():
            serial = itertools.count()  # a checkpoint's second run gets the parameters of its first

            def parameter(*shape):
                key = next(serial)
                return (
                    parameters[key] if key in parameters else parameters.setdefault(key, self.tensor(*shape))
                )

            message = Message(self.seed + 1, parameter, (lambda: None) if is_recomputed else self.scribble)
            self.trace.append(message.trace)
            # A checkpoint's function runs twice, and so must not write to what it is given.
            data = (edge.clone(), weight.clone()) if is_recomputed else (edge, weight)
            return layer(self.aggregation, flow)(x, edge_index, *data, message, second_graph)

        return forward

    def results(self, patch, checkpoint=checkpoint):
        """The output, every gradient, the data afterwards and the next random number."""
        forward = self.forward_function()
        torch.manual_seed(self.seed)
        mode = {
            "no_grad": torch.no_grad,
            "inference_mode": torch.inference_mode,
            "hooks": lambda: torch.autograd.graph.saved_tensors_hooks(
                lambda tensor: tensor.detach().numpy().copy(), torch.from_numpy
            ),
        }.get(self.mode, contextlib.nullcontext)
        with contextlib.ExitStack() as patched:
            patched.enter_context(patch())
            with mode():
                out = checkpoint(forward, use_reentrant=False) if "checkpoint" in self.mode else forward()
            if "outside" in self.mode:
                patched.close()
            if "checkpoint" not in self.mode and self.random.random() < 0.2:
                self.scribble()
            return [out, *self.gradients(out), *self.data, torch.rand(1)]

    def gradients(self, out):
        found = []
        for is_last in [False, True] if self.mode == "second order" else [True]:
            if out.requires_grad:
                seed = torch.linspace(-1, 2, out.numel(), dtype=out.dtype).view(out.shape)
                gradients = torch.autograd.grad(
                    out, self.leaves, seed, create_graph=not is_last, materialize_grads=True
                )
                found += gradients
                out = torch.cat([gradient.flatten() for gradient in gradients])
            elif is_last:  # what stock finds to be constant, we may find to have a gradient of 0
                found += map(torch.zeros_like, self.leaves)
        return found


def saving_copies(function, use_reentrant):
    """What a checkpoint should amount to: backward reads each tensor as it was when it was saved."""
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda copy: copy):
        return function()


def difference(ours, stock, tolerance):
    """Words for the first result that differs, or None."""
    if [(type(each), each.shape, each.dtype) for each in ours] != [
        (type(each), each.shape, each.dtype) for each in stock
    ]:
        return "the results differ in number, type or shape"
    for at, (mine, theirs) in enumerate(zip(ours, stock, strict=True)):
        scale = max(1, float(theirs.detach().nan_to_num(0, 0, 0).abs().max()))
        if not torch.allclose(mine, theirs, rtol=0, atol=tolerance * scale, equal_nan=True):
            return f"result {at} is off by {float((mine - theirs).detach().abs().max()):.3g} in {scale:.3g}"
    return None


def compare(seed):
    """Raises AssertionError on a difference. Otherwise says how the program ran.

    Stock has no one answer where a few bits of its input change its result, as at a near tie. Only then do other
    values get a turn. Under a checkpoint, torch misses a write to a tensor that backward needs, and stock's gradient
    is then false. Ours may be the true one instead.
    """
    for draw in range(DRAWS):
        try:
            stock = Run(seed, draw).results(contextlib.nullcontext)
        except RuntimeError:
            return "stock raises"  # mostly for a write to a tensor that backward needs
        edgefuse.report(reset=True)
        run = Run(seed, draw)
        try:
            with stages_at_any_size() if seed % 2 else contextlib.nullcontext():
                ours = run.results(edgefuse.patch)
        except Exception as error:
            raise AssertionError(f"program {seed} raises {error!r}: {run.trace}") from error
        tolerance = TOLERANCES[run.dtype]
        if (found := difference(ours, stock, tolerance)) is None:
            return "fused" if any(layer.accelerated for layer in edgefuse.report().layers) else "not fused"
        if "checkpoint" in run.mode:
            true = Run(seed, draw).results(contextlib.nullcontext, saving_copies)
            if difference(ours, true, tolerance) is None:
                return "stock's gradient is false"
        nudged = (Run(seed, draw, nudge).results(contextlib.nullcontext) for nudge in range(1, NUDGES + 1))
        assert any(difference(each, stock, tolerance) for each in nudged), (
            f"program {seed}: {found}: {run.trace}"
        )
    return "stock is unstable"


def main(count, first_seed=0, compare=compare):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    residency.release = lambda: None  # which would unload LLVM between compiles
    outcomes = Counter()
    for seed in itertools.count(first_seed):
        try:
            outcomes[compare(seed)] += 1
        except AssertionError as error:
            outcomes["different"] += 1
            print(error, flush=True)
        is_done = outcomes["fused"] + outcomes["not fused"] + outcomes["different"] >= count
        if is_done or seed % 500 == 499:
            print(f"seeds {first_seed} to {seed}: {dict(outcomes)}", flush=True)
        if is_done:
            return int(outcomes["different"] > 0)


if __name__ == "__main__":
    os.environ.setdefault("EDGEFUSE_BACKEND", "cpu")  # which also turns the size rule off
    sys.exit(main(*map(int, sys.argv[1:])))
