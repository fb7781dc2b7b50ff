"""Masks and indices that a closure takes from outside `data`, such as a fold's split.

The data's digest cannot cover them, and they show only when a closure runs. So a checkpoint records those that every
step used, and those of the evaluations after the loop, and a resumed job is checked at its first calls.
"""

from collections.abc import Callable, Iterable

from edgefuse.distributed.errors import warn

_DIFFERENCE = (
    "the closure takes another mask or index from outside `data`, as another fold or an unseeded split would"
)


class OutsideMasks:
    def __init__(
        self,
        of_steps: Iterable[str] = (),
        of_evaluations: Iterable[str] = (),
        refusal: Callable[[str], Exception] = ValueError,
    ) -> None:
        """The first two are what `stored` gave. `refusal` makes the error for a difference."""
        self._stored_of_steps = set(of_steps)
        self._stored_of_evaluations = set(of_evaluations)
        self._of_steps = set[str]()
        self._of_evaluations = set(of_evaluations)
        self._refusal = refusal
        self._steps = 0
        self._is_past_loop = False  # a later loop is a new phase of training, which may have other masks

    @property
    def _is_unchecked(self) -> bool:
        """Whether the job resumed from training with such masks, and has taken no step to compare them."""
        return bool(self._stored_of_steps) and self._steps == 0

    def stored(self) -> dict[str, list[str]]:
        """One step cannot tell a fixed mask from one that is drawn anew each time."""
        of_steps = self._of_steps if self._steps > 1 else self._stored_of_steps
        return {"of_steps": sorted(of_steps), "of_evaluations": sorted(self._of_evaluations)}

    def check_step(self, used: set[str]) -> None:
        """Some layers make indices of their own, so one more or one fewer is no difference. A swap is."""
        is_swapped = bool(self._stored_of_steps - used and used - self._stored_of_steps)
        if self._is_unchecked and is_swapped and not self._is_past_loop:
            raise self._refusal(_DIFFERENCE)

    def record_step(self, used: set[str]) -> None:
        self._of_steps = self._of_steps & used if self._steps else set(used)
        self._of_evaluations = set()
        self._steps += 1

    def check_last_evaluation(self, used: set[str]) -> None:
        """For an evaluation after the loop, which is all that the restart of a finished job does."""
        if not self._is_unchecked:
            self._of_evaluations |= used if self.stored()["of_steps"] else set()
        elif self._stored_of_evaluations and not used <= self._stored_of_evaluations:
            raise self._refusal(_DIFFERENCE)

    def record_end_of_loop(self) -> None:
        self._is_past_loop = True
        if self._is_unchecked:
            warn(
                "the checkpoint has no steps left, and was trained with a mask or index from outside `data`, "
                "which may not be this job's. Put splits in `data`, and give each fold a folder of its own",
                stacklevel=3,
            )
