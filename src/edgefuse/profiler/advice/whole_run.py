"""Turns the time that a change saves in one step into its gain on the whole run, as a range."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from edgefuse.profiler.phases import Phase
from edgefuse.profiler.recording.steps import Step
from edgefuse.profiler.timeline.loaders import LoaderRecord

_MODEL_PHASES = ("forward", "backward", "optimiser", "evaluation")
_MAX_SLOWNESS_OF_STEPS = 1.25  # over the recorded ones; any further time is taken to be other work
_STEPS_OF_WARM_UP = 2  # by which the first steps together may be slower still
_MIN_WAIT_OF_BUSY_WORKERS = 0.2  # as a share of the loop


class Saving(NamedTuple):
    """What a change saves, in one of the outcomes that bound a prediction."""

    model: float  # seconds a step
    loading: float = 0.0  # seconds a step, for which the program no longer loads or waits
    once: float = 0.0  # seconds at the start; negative for a cost
    pyg_worker_share: float = 1.0  # of their present time for a batch, for the workers of PyG's loaders


class Outcomes(NamedTuple):
    worst: Saving
    likely: Saving
    best: Saving


@dataclass(frozen=True)
class Run:
    seconds: float
    steady_seconds: float  # without the start-up
    model_seconds: float
    other_seconds: float  # saving, and what is unexplained
    steps: int
    typical_steps: float  # how many times over the model does the work of the typical step
    loaders: tuple[LoaderRecord, ...]

    @classmethod
    def of(
        cls, phases: tuple[Phase, ...], step: Step, steps: int, loaders: tuple[LoaderRecord, ...]
    ) -> "Run":
        """`steps` is 0 if the whole run counts as one."""
        by_name = {phase.name: phase.seconds for phase in phases}
        seconds = max(sum(by_name.values()), 1e-9)
        model = max(sum(by_name[name] for name in _MODEL_PHASES), 1e-9)
        other = by_name["saving"] + by_name["unexplained"]
        if not steps:
            return cls(max(seconds, step.seconds), step.seconds, model, other, 1, 1, loaders)
        loading = sum(
            totals.seconds for site, totals in step.totals_by_site.items() if site.phase == "loading"
        )
        in_model = step.seconds - loading - min(other / steps, step.seconds - step.op_seconds)
        typical_steps = min(model / max(in_model, 1e-9), _MAX_SLOWNESS_OF_STEPS * steps + _STEPS_OF_WARM_UP)
        steady = max(seconds - by_name["start-up"], 1e-9)
        return cls(seconds, steady, model, other, steps, typical_steps, loaders)

    @property
    def is_sampled(self) -> bool:
        return any(loader.fan_outs for loader in self.loaders)

    def seconds_saved(self, saving: Saving, is_best_case: bool = False) -> float:
        """In all steps. A loop over a loader's batches goes no faster than its workers make them."""
        saved = saving.model * self.typical_steps
        loaders = [loader for loader in self.loaders if loader.workers]
        in_all_loops = max(self.model_seconds, sum(loader.body_seconds for loader in loaders))
        total = saved + saving.loading * self.steps
        for loader in loaders:
            in_loop = saved * loader.body_seconds / in_all_loops
            least = _seconds_of_workers(loader, is_best_case)
            new_least = least * (saving.pyg_worker_share if loader.is_accelerable else 1)
            total += max(least, loader.body_seconds) - max(new_least, loader.body_seconds - in_loop) - in_loop
        return min(total, 0.999 * self.steady_seconds)

    def speed_up(self, saving: Saving, is_best_case: bool = False) -> float:
        return self.seconds / (self.seconds - self.seconds_saved(saving, is_best_case) - saving.once)

    def long_run_speed_up(self, saving: Saving, is_best_case: bool = False) -> float:
        return self.steady_seconds / (self.steady_seconds - self.seconds_saved(saving, is_best_case))


def keeps_program_waiting(loader: LoaderRecord) -> bool:
    loop = loader.body_seconds + loader.later_batch_seconds
    return bool(loader.workers) and loader.later_batch_seconds > _MIN_WAIT_OF_BUSY_WORKERS * loop


def _seconds_of_workers(loader: LoaderRecord, is_best_case: bool) -> float:
    """What they need for the batches after each epoch's first. Spawned ones do not say, so it is only bounded."""
    loop = loader.body_seconds + loader.later_batch_seconds
    if (measured := loader.worker_seconds()) is not None:
        a_batch = measured[0]
    elif keeps_program_waiting(loader):
        return loop
    else:
        a_batch = 0 if is_best_case else loader.first_batch_seconds / max(loader.epochs, 1)
    return min(a_batch * (loader.batches - loader.epochs) / loader.workers, loop)


def rounded_outwards(first: float, second: float) -> tuple[float, float]:
    """A range of speed-ups, to the digits that a prediction has."""
    low, high = sorted((first, second))
    low_unit, high_unit = map(_unit, (low, high))
    return (
        round(max(math.floor(low / low_unit + 1e-9), 1) * low_unit, 2),
        round(math.ceil(high / high_unit - 1e-9) * high_unit, 2),
    )


def _unit(speed_up: float) -> float:
    limits = ((0.2, 0.01), (3, 0.1), (6, 0.5), (20, 1), (60, 5))
    return next((unit for limit, unit in limits if speed_up < limit), 10)
