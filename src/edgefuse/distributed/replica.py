"""What every worker holds a copy of: the model, the optimiser, and where training stands.

`Job` trains it, checkpoints store its `state()`, and a lagging worker adopts that of another.
"""

import contextlib
import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from edgefuse.core.trees import tensors_in
from edgefuse.distributed.comm.communicator import Communicator
from edgefuse.distributed.tensor.row_sharding import name_of
from edgefuse.distributed.tensor.sharded import CannotShard, Sharded


def _random_state() -> dict[str, Any]:
    kind, keys, *rest = cast(tuple[Any, ...], np.random.get_state())
    numpy_state = (kind, torch.from_numpy(keys.astype(np.int64)), *rest)
    return {"torch": torch.get_rng_state(), "python": random.getstate(), "numpy": numpy_state}


def _set_random_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    np.random.set_state((state["numpy"][0], state["numpy"][1].numpy().astype(np.uint32), *state["numpy"][2:]))


@dataclass
class Replica:
    model: torch.nn.Module
    optimiser: torch.optim.Optimizer | None
    also: Sequence[Any]  # each has `state_dict` and `load_state_dict`
    seed: int
    step: int = 0  # how many are done
    is_diverged: bool = False  # the last step was not finite, by the model's own doing
    adoptions: int = 0  # how often another state has replaced this one
    _outer: dict[str, Any] | None = None  # the script's own random state, during a call
    _cached: list[tuple[torch.nn.Module, str, Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        """Notes the model's tensors that hold infinities by design."""
        tensors = self.state()["model"].items()
        self._unbounded = {name for name, each in tensors if any(t.isinf().any() for t in tensors_in(each))}

    def parameters(self) -> list[Tensor]:
        groups = self.optimiser.param_groups if self.optimiser else []
        every = itertools.chain(self.model.parameters(), *(group["params"] for group in groups))
        return [each for each in {id(each): each for each in every}.values() if not is_lazy(each)]

    def _other_parameters(self) -> list[Tensor]:
        """Those that the optimiser has, and the model has not."""
        own = {id(each) for each in self.model.parameters()}
        return [each for each in self.parameters() if id(each) not in own]

    def state(self) -> dict[str, Any]:
        tensors = self.model.state_dict(keep_vars=True).items()
        return {
            "step": self.step,
            "seed": self.seed,
            "model": {name: each for name, each in tensors if not is_lazy(each)},
            "other parameters": self._other_parameters(),
            "optimiser": self.optimiser and self.optimiser.state_dict(),
            "also": [each.state_dict() for each in self.also],
            "random": self._outer or _random_state(),
        }

    def is_finite_state(self, state: dict[str, Any]) -> bool:
        """Whether the weights, the buffers and the optimiser's moments in a `state()` are finite."""
        bounded = [each for name, each in state["model"].items() if name not in self._unbounded]
        bounded += [state["other parameters"], state["optimiser"] and state["optimiser"]["state"]]
        unbounded = [each for name, each in state["model"].items() if name in self._unbounded]
        has_nan = any(each.isnan().any() for each in tensors_in(unbounded))
        return not has_nan and all(each.isfinite().all() for each in tensors_in(bounded))

    def mismatch(self, state: dict[str, Any]) -> str | None:
        """How the model in a `state()` differs from this one."""
        current = self.model.state_dict(keep_vars=True)
        for name in sorted({*current, *state["model"]}):
            both = (current.get(name), state["model"].get(name))
            shapes = [list(t.shape) if isinstance(t, Tensor) and not is_lazy(t) else None for t in both]
            differs = name not in state["model"] or shapes[0] != shapes[1]
            if name not in current or (differs and not is_lazy(current[name])):
                return f"its {name} is {shapes[1] or 'missing'}, and the model's {shapes[0] or 'missing'}"
        return None

    def adopt(self, state: dict[str, Any]) -> None:
        """Raises ValueError if it is of another model."""
        if mismatch := self.mismatch(state):
            raise ValueError(mismatch)
        others = self._other_parameters()
        stored_counts = (len(state["also"]), len(state["other parameters"]))
        if self.optimiser and (len(self.also), len(others)) != stored_counts:
            raise ValueError("it was made with other objects in `also`, or other parameters in the optimiser")
        self.adopt_weights(state)
        if self.optimiser and state["optimiser"]:
            self.optimiser.load_state_dict(state["optimiser"])
            self.adopt_other_parameters(state)
        for each, stored in zip(self.also, state["also"], strict=False):
            each.load_state_dict(stored)
        self.step = state["step"]
        self.seed = state["seed"]
        self.adoptions += 1
        _set_random_state(state["random"])

    def adopt_other_parameters(self, state: dict[str, Any]) -> None:
        with torch.no_grad():
            for ours, theirs in zip(self._other_parameters(), state["other parameters"], strict=True):
                ours.copy_(theirs)

    def adopt_weights(self, state: dict[str, Any]) -> None:
        for name, ours in self.model.state_dict(keep_vars=True).items():
            if is_lazy(ours) and name in state["model"]:
                ours.materialize(state["model"][name].shape)
        self.model.load_state_dict(self.model.state_dict() | state["model"])

    @contextlib.contextmanager
    def attempt(self, seed_key: object) -> Iterator[None]:
        """Draws the same random numbers on every worker and at every try. A failure leaves the buffers as they were."""
        outer = self._outer = _random_state()
        seed = int(name_of(self.seed, self.step, seed_key)[:15], 16)
        buffers = [(each, each.clone()) for each in self.model.buffers() if not is_lazy(each)]
        for module, name, value in self._cached:
            vars(module)[name] = value
        torch.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
            self._cached = self._take_caches()
        except BaseException:
            self._take_caches()  # and drop them, since only some workers may have filled a new one
            with torch.no_grad():
                for buffer, before in buffers:
                    buffer.copy_(before)
            raise
        finally:
            _set_random_state(outer)
            self._outer = None

    def check_loss(self, loss: object) -> None:
        """Of what a closure returned."""
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise TypeError(f"the closure must return the loss as a tensor of one number, but returned {got}")
        if any(each.grad is not None for each in self.parameters()):
            raise RuntimeError("the closure must not call backward: step does that, and the optimiser's step")

    def backward(self, loss: Any, comm: Communicator) -> float:
        """Leaves the whole graph's gradients in the parameters."""
        self.check_loss(loss)
        if any(isinstance(each, Sharded) for each in self.model.buffers()):
            raise CannotShard("this model cannot be sharded: it keeps a tensor of nodes or edges in a buffer")
        loss.backward(torch.full_like(loss, 1 / comm.size))
        by_type: dict[object, list[Tensor]] = {}
        for each in self.parameters():
            if each.grad is not None:
                each.grad = each.grad.to_dense()
                by_type.setdefault((each.dtype, each.device), []).append(each.grad)
        for gradients in by_type.values() if comm.size > 1 else ():
            total = comm.all_reduce(torch.cat([each.reshape(-1) for each in gradients]), "gradients")
            parts = total.split([each.numel() for each in gradients])
            for gradient, part in zip(gradients, parts, strict=True):
                gradient.copy_(part.view(gradient.shape))
        return loss.item()

    def is_finite(self, loss: Any) -> bool:
        gradients = [p.grad.reshape(-1).float().cpu() for p in self.parameters() if p.grad is not None]
        return math.isfinite(loss) and (not gradients or bool(torch.cat(gradients).isfinite().all()))

    def norm_and_sum(self) -> list[float]:
        """Of all the weights, to compare the workers' copies."""
        parts = [p.detach().reshape(-1).cpu().double() for p in self.parameters() if not p.is_complex()]
        flat = torch.cat(parts) if parts else torch.zeros(1)
        return [math.sqrt(flat @ flat), float(flat.sum())]

    def clear_gradients(self) -> None:
        for each in self.parameters():
            each.grad = None

    def forget_shards(self) -> None:
        self._cached.clear()

    def _take_caches(self) -> list[tuple[torch.nn.Module, str, Any]]:
        """A `cached=True` layer holds sharded tensors only in a call, so it can be copied or run whole between two."""
        taken = []
        for module in self.model.modules():
            for name, value in vars(module).items():
                if name.startswith("_cache") and any(isinstance(each, Sharded) for each in tensors_in(value)):
                    taken.append((module, name, value))
                    vars(module)[name] = None
        return taken
