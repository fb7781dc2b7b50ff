"""`edgefuse health baseline` and `check`: measures a launcher's workers, or this process alone, outside any job."""

from pathlib import Path
from typing import Any

from edgefuse.core import internals, launch
from edgefuse.distributed.comm.communicator import Communicator
from edgefuse.distributed.comm.network import Network
from edgefuse.distributed.comm.rendezvous import Rendezvous
from edgefuse.distributed.health import measurements, store, thresholds
from edgefuse.distributed.health.measurements import Measurement
from edgefuse.distributed.membership.view import first_hops

HEALTHY = 0
FAULTY = 1
NO_BASELINE = 3
_SAMPLES = 15
_TIMEOUT = 6.0


def run(command: str, root: str | None, replace: bool) -> dict[str, Any]:
    """For "baseline" or "check". Every worker gets the first one's outcome, whose "code" is for the scheduler."""
    internals.SHARDING.require()
    rendezvous = Rendezvous(launch.current())
    rendezvous.close()
    network = Network(rendezvous, _TIMEOUT)
    try:
        network.await_links()
        comm = _communicator(network)
        now = measurements.measure(comm, _SAMPLES)
        history = store.history_of(now, None if root is None else Path(root))
        try:
            own: dict[str, Any] = {"baseline": history.baseline()}
        except (OSError, ValueError) as error:
            own = {"baseline": None} if replace and command == "baseline" else {"error": str(error)}
        known = comm.all_gather_object(own)
        if problem := next((each["error"] for each in known if "error" in each), None):
            return {"code": NO_BASELINE, "error": problem}
        baselines = [each["baseline"] for each in known if each["baseline"]]
        original = min(baselines, key=lambda each: each["time"], default=None)
        is_baseline = command == "baseline"
        outcome = _baseline(now, original, replace) if is_baseline else _check(now, original, history)
        if network.is_first_here(comm.members) and "error" not in outcome:
            (history.save_baseline if is_baseline else history.add)(now)
        return comm.all_gather_object(outcome | {"folder": str(history.folder), "measurement": now})[0]
    finally:
        network.close()


def _communicator(network: Network) -> Communicator:
    """Its messages go round links that are down from the start."""
    numbers = range(len(network.workers))
    down = [(other, one) for one in numbers for other in range(one) if not network.was_linked(one, other)]
    network.next_hops = first_hops(network.number, numbers, down)

    def check(awaited: int) -> None:
        failed = [(one, other) for one in numbers for _, other in network.heartbeats[one].link_errors]
        if failed or not network.hears(awaited):
            one, other = failed[0] if failed else (network.number, awaited)
            raise ConnectionError(
                f"the link between {network.workers[one].name} and {network.workers[other].name} failed"
            )

    return Communicator(network, numbers, 0, check)


def _baseline(now: Measurement, original: Measurement | None, replace: bool) -> dict[str, Any]:
    findings = [vars(each) for each in thresholds.findings(now, now)]
    if findings:
        error = "a faulty system is no baseline, so none was stored"
        return {"code": FAULTY, "findings": findings, "error": error}
    if original and not (replace or original.get("is_provisional")):
        error = "these workers have a baseline already; pass --replace to take a new one"
        return {"code": NO_BASELINE, "error": error}
    return {"code": HEALTHY, "findings": [], "replaced": original and original["time"]}


def _check(now: Measurement, original: Measurement | None, history: store.History) -> dict[str, Any]:
    findings = [vars(each) for each in thresholds.findings(now, original or now)]
    if original is None:
        error = (
            f"these {len(now['workers'])} workers have no baseline; take one with `edgefuse health baseline`"
        )
        return {"code": FAULTY if findings else NO_BASELINE, "findings": findings, "error": error}
    later = [each for each in history.later(original["time"]) if each["time"] != now["time"]]
    drifts = [vars(each) for each in thresholds.drifts(original, [*later, now])]
    code = FAULTY if findings else HEALTHY
    return {"code": code, "findings": findings, "drift": drifts, "baseline": original}
