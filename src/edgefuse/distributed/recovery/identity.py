"""What a checkpoint belongs to, and how a job differs from that. `Replica.mismatch` checks the model's shapes."""

import math
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from edgefuse.distributed.recovery.checkpoints import State
from edgefuse.distributed.replica import Replica

Settings = dict[str, Any]

# These choose an implementation or name the parameters, and leave the mathematics alone.
_NOT_SETTINGS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable", "verbose"}
_MAX_NAMED = 4

# Those of this process's earlier jobs. They hold the settings that such a job ended on, not those it began with.
used_optimisers: weakref.WeakSet[Any] = weakref.WeakSet()


@dataclass(frozen=True)
class Identity:
    data: dict[str, str]  # a digest of each attribute
    optimiser: str  # its class
    parameters: list[list[str]]  # the names in each of its groups
    also: list[str]  # their classes
    settings: Settings  # of the optimiser, the schedulers and the loader, before the first step

    @classmethod
    def of(cls, replica: Replica, data: dict[str, str], loader: Settings) -> "Identity":
        names = {id(parameter): name for name, parameter in replica.model.named_parameters()}
        groups = replica.optimiser.param_groups if replica.optimiser else []
        return cls(
            data,
            type(replica.optimiser).__name__,
            [[names.get(id(parameter), "") for parameter in group["params"]] for group in groups],
            [type(each).__name__ for each in replica.also],
            _settings_in(replica.state(), replica) | loader,
        )


def _optimiser_settings(state: State) -> Settings:
    groups = state["optimiser"]["param_groups"] if state["optimiser"] else []
    found: Settings = {}
    for at, group in enumerate(groups):
        suffix = f" of parameter group {at}" if len(groups) > 1 else ""
        found |= {f"{name}{suffix}": value for name, value in group.items() if name not in _NOT_SETTINGS}
    return _plain(found)


def _settings_in(state: State, replica: Replica) -> Settings:
    """Those of the optimiser and the schedulers, by names that a message can use."""
    found = _optimiser_settings(state)
    for at, (each, own) in enumerate(zip(replica.also, state["also"], strict=False)):
        if isinstance(each, LRScheduler):
            found |= _of_scheduler(own, f"also[{at}]")
    return _plain(found)


def _of_scheduler(state: State, owner: str) -> Settings:
    found = {f"{owner}.{name}": value for name, value in state.items() if not name.startswith("_")}
    if "_milestones" in state:
        found[f"{owner}.milestones"] = state["_milestones"]
    for at, inner in enumerate(state.get("_schedulers", ())):
        found |= _of_scheduler(inner, f"{owner}.schedulers[{at}]")
    return found


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _are_equal(one: Any, other: Any) -> bool:
    """A scheduler computes its first rate, and may round it differently on another machine."""
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-12) or (math.isnan(one) and math.isnan(other))
    return bool(one == other)


def _changed_settings(ours: Settings, first: Settings, last: Settings) -> list[str]:
    """Those that are neither as in `first` nor as in `last`. Releases of torch add some, so a new one is let pass."""
    return [
        f"{name} was {first[name]!r}, and is now {value!r}"
        for name, value in ours.items()
        if name in first
        and not _are_equal(value, first[name])
        and not _are_equal(value, last.get(name, first[name]))
    ]


def changed_data(ours: Identity, theirs: Identity, prefix: str = "") -> list[str]:
    return [
        f"{name} "
        + ("is new" if name not in theirs.data else "differs" if name in ours.data else "is missing")
        for name in sorted({*ours.data, *theirs.data})
        if name.startswith(prefix) and ours.data.get(name) != theirs.data.get(name)
    ]


def _changed_objects(ours: Identity, theirs: Identity) -> list[str]:
    if ours.optimiser != theirs.optimiser:
        return [f"the optimiser was {theirs.optimiser}, and is now {ours.optimiser}"]
    if ours.parameters != theirs.parameters:
        return ["the optimiser has other parameters, or has them in other groups or in another order"]
    if ours.also != theirs.also:
        return [f"`also` was [{', '.join(theirs.also)}], and is now [{', '.join(ours.also)}]"]
    return []


def differences(ours: Identity, theirs: Identity | None, stored: State, replica: Replica) -> list[str]:
    """The reasons to refuse the checkpoint `stored`, which has no identity if it is of version 1."""
    if theirs is not None:
        last = _settings_in(stored, replica) if replica.optimiser in used_optimisers else {}
        changes = _changed_objects(ours, theirs) or _changed_settings(ours.settings, theirs.settings, last)
        return changed_data(ours, theirs) + changes
    if replica.optimiser and stored["optimiser"]:  # each kind of optimiser has settings that the others lack
        ignored = _NOT_SETTINGS | {"initial_lr"}
        own = set(replica.optimiser.state_dict()["param_groups"][0]) - ignored
        other = set(stored["optimiser"]["param_groups"][0]) - ignored
        if own - other and other - own:
            return [f"its optimiser was not {ours.optimiser}"]
    return []


def possible_changes_in_version_1(ours: Identity, stored: State) -> list[str]:
    """It holds only the last settings, which the script may have changed as it trained, so they prove nothing."""
    last = _optimiser_settings(stored)
    unscheduled = {name: value for name, value in ours.settings.items() if f"initial_{name}" not in last}
    return _changed_settings(unscheduled, last, last)


def listed(differences: list[str]) -> str:
    more = len(differences) - _MAX_NAMED
    return "; ".join(differences[:_MAX_NAMED]) + (f"; and {more} more" if more > 0 else "")
