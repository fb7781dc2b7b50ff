"""Loading and evaluation, which need not come in every step. They are recorded apart, and shared among the steps."""

from dataclasses import dataclass, field

from edgefuse.profiler.recording.scopes import Scope
from edgefuse.profiler.recording.steps import Step
from edgefuse.profiler.timeline.loaders import LoaderRecord
from edgefuse.profiler.timeline.stretches import Context, Evaluation

_COMPILING = "edgefuse compiling"


@dataclass
class Interlude:
    """All the stretches of one loader, or of the evaluation that one line begins."""

    source: LoaderRecord | Evaluation
    seconds: float = 0  # recorded or not
    recorded: Step = field(default_factory=Step)

    def __post_init__(self) -> None:
        self._scope = Scope(self.source.name) if isinstance(self.source, LoaderRecord) else None

    def add(self, stretch: Step) -> None:
        """A loader's ops take its name, since their own lines are a library's."""
        if (scope := self._scope) is None:
            self.recorded.add(stretch, moved=lambda site: site._replace(phase="evaluation"))
        else:
            self.recorded.add(stretch, moved=lambda site: site._replace(phase="loading", scope=scope))

    def share(self, steps: int) -> Step:
        """What falls to each of so many steps. With 0, the run counts as one step, which was recorded whole."""
        sites = self.recorded.totals_by_site
        ops = Step({site: totals for site, totals in sites.items() if site.op != _COMPILING or not steps})
        recorded_seconds = max(self.recorded.seconds - self.recorded.op_seconds, 0) + ops.op_seconds
        share = Step()
        if not steps:
            share.add(self.recorded)
        elif recorded_seconds:
            share.add(ops, self.seconds / recorded_seconds / steps)
        if steps:
            share.wall = self.seconds / steps
        if isinstance(self.source, LoaderRecord):
            op = "waiting for workers" if self.source.workers else "outside torch's ops"
            share.add_loading(self.source.name, op, share.seconds - share.op_seconds)
        return share


def source_of(context: Context) -> LoaderRecord | Evaluation | None:
    """None for a stretch of the step itself. In a program that does not train, the evaluation is the step."""
    return context.loader or (None if context.is_early else context.evaluation)
