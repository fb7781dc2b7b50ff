"""Runs the script as often as the verdict takes, each time in a process of its own."""

import enum
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace

from edgefuse.check import rollback, verdict
from edgefuse.check.records import Job, Kind, Observation, Run, Side
from edgefuse.check.verdict import Origin
from edgefuse.core.subprocesses import Child, job_arguments

_OUTPUT = "output.txt"
_LINES_OF_OUTPUT = 15


class Verdict(enum.StrEnum):
    SAME = "same"
    DIFFERENT = "different"
    FAILS_STOCK = "fails without the patch"
    UNREPEATABLE = "does not repeat"
    NOTHING = "nothing to compare"


@dataclass
class Outcome:
    verdict: Verdict
    stock: Run
    patched: Run | None = None
    nudged: Run | None = None
    lent_extensions: bool = False
    differences: list[Observation] = field(default_factory=list)
    origin: Origin | None = None


def check(
    script: str, arguments: list[str], steps: int, static_graphs: bool, main: str, log: Callable[[str], None]
) -> Outcome:
    """`main` is the module that runs a side, given its `Job`. Raises OSError."""
    folder = tempfile.mkdtemp(prefix="edgefuse-check-")
    try:
        outcome = _Check(Job(script, arguments, folder, steps, static_graphs), main, log).outcome()
    except _NotRestoredError as error:
        raise OSError(f"{error}; copies of the files that the script changed are in {folder}") from None
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    shutil.rmtree(folder, ignore_errors=True)
    return outcome


class _NotRestoredError(Exception):
    pass


@dataclass
class _Check:
    job: Job
    main: str
    log: Callable[[str], None]

    def outcome(self) -> Outcome:
        stock = self._stock()
        outcome = Outcome(Verdict.SAME, stock, lent_extensions=self.job.lends_extensions)
        if not (stock.observations and stock.imported_pyg):
            return replace(outcome, verdict=Verdict.FAILS_STOCK if stock.failure else Verdict.NOTHING)
        self.log("Running it patched")
        patched = outcome.patched = self._run(replace(self.job, name=Side.PATCHED, side=Side.PATCHED))
        ends_alike = (patched.steps, bool(patched.failure)) == (stock.steps, bool(stock.failure))
        if verdict.differences(stock, patched) or not ends_alike:
            self.log("Running it stock again, to see what rounding explains")
            nudged = outcome.nudged = self._run(replace(self.job, name=Side.NUDGED, side=Side.NUDGED))
            has_crashed = patched.failure and not (stock.failure or nudged.failure)
            if verdict.does_not_repeat(stock, nudged) and not has_crashed:
                return replace(outcome, verdict=Verdict.UNREPEATABLE)
            outcome.differences = verdict.differences(stock, patched, nudged)
        if outcome.differences:
            outcome.origin = self._origin(stock, outcome.differences)
        if outcome.differences or not ends_alike:
            return replace(outcome, verdict=Verdict.DIFFERENT)
        if not patched.observations:
            return replace(outcome, verdict=Verdict.NOTHING)
        return replace(outcome, verdict=Verdict.FAILS_STOCK) if stock.failure else outcome

    def _stock(self) -> Run:
        self.log("Running it stock")
        stock = self._run(self.job)
        if stock.failure or (stock.imported_pyg and not stock.observations):
            self.log("Running it stock with our stand-ins for PyG's extensions")
            lending = replace(self.job, name="lent", stock_name="lent", lends_extensions=True)
            lent = self._run(lending)
            if len(lent.observations) > len(stock.observations) or lent.failure != stock.failure:
                self.job = lending
                stock = lent
        if stock.kept_files and not stock.failure:  # preparing it may have drawn random numbers
            self.log("Running it stock again, now that its data set is prepared")
            self.job = replace(self.job, name="prepared", stock_name="prepared")
            stock = self._run(self.job)
        return stock

    def _origin(self, stock: Run, found: list[Observation]) -> Origin | None:
        first = found[0]
        if first.kind == Kind.UPDATE:
            return None
        self.log(f"Following step {first.step} layer by layer, stock and patched")
        job = replace(self.job, name="traced stock", stock_name="traced stock", traced_step=first.step)
        job = replace(job, traces_gradients=first.kind == Kind.GRADIENT)
        self._run(job)
        traced = self._run(replace(job, name="traced", side=Side.PATCHED))
        return verdict.origin(stock, traced, [each for each in found if each.step == first.step])

    def _run(self, job: Job) -> Run:
        job.own_folder.mkdir()
        try:
            status = _execute(self.main, job)
        finally:
            try:
                kept = rollback.undo(job.own_folder)
            except OSError as error:
                raise _NotRestoredError(error) from None
        try:
            run = Run.load(job.own_folder)
        except (OSError, ValueError):
            run = Run(failure=f"Its process ended with status {status}.")
            run.save(job.own_folder)
        lines = (job.own_folder / _OUTPUT).read_text("utf-8", "replace").splitlines()
        return replace(run, kept_files=kept, last_output=lines[-_LINES_OF_OUTPUT:])


def _execute(main: str, job: Job) -> int:
    variables = {"PYTHONHASHSEED": "0", **os.environ}
    with (
        (job.own_folder / _OUTPUT).open("wb") as output,
        Child(
            job_arguments(main, asdict(job)), env=variables, pipes=False, stderr=output, own_session=True
        ) as child,
    ):
        return child.wait()
