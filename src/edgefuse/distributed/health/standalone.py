"""Measures a set of workers outside any job: those of a launcher, or this process alone."""

from pathlib import Path
from typing import Any

from edgefuse.core import internals, launch
from edgefuse.distributed.comm.group import Group
from edgefuse.distributed.comm.network import Network
from edgefuse.distributed.comm.rendezvous import Meeting
from edgefuse.distributed.health import judging, measuring, store
from edgefuse.distributed.health.decree import first_hops
from edgefuse.distributed.health.measuring import Measurement

HEALTHY, FAULTY, NO_BASELINE = 0, 1, 3
_SAMPLES, _TIMEOUT = 15, 6.0


def run(command: str, root: str | None, replace: bool) -> dict[str, Any]:
    """For "baseline" or "check". Every worker gets the first one's outcome, whose "code" is for the scheduler."""
    internals.SHARDING.require()
    meeting = Meeting(launch.current())
    meeting.close()
    network = Network(meeting, _TIMEOUT)
    try:
        network.await_links()
        group = _group(network)
        now = measuring.measure(group, _SAMPLES)
        folder = store.folder_for(now["workers"], None if root is None else Path(root))
        try:
            own: dict[str, Any] = {"baseline": store.baseline(folder)}
        except (OSError, ValueError) as error:
            own = {"baseline": None} if replace and command == "baseline" else {"error": str(error)}
        known = group.share(own)
        if problem := next((each["error"] for each in known if "error" in each), None):
            return {"code": NO_BASELINE, "error": problem}
        original = min(
            (each["baseline"] for each in known if each["baseline"]),
            key=lambda each: each["time"],
            default=None,
        )
        outcome = (
            _baseline(now, original, replace) if command == "baseline" else _check(now, original, folder)
        )
        if network.is_first_here(group.members) and "error" not in outcome:
            (store.save_baseline if command == "baseline" else store.add)(folder, now)
        return group.share(outcome | {"folder": str(folder), "measurement": now})[0]
    finally:
        network.close()


def _group(network: Network) -> Group:
    """Its messages go round links that are down from the start."""
    numbers = range(len(network.workers))
    down = [[one, other] for one in numbers for other in range(one) if not network.was_linked(one, other)]
    network.relays = {
        target: hop for target, hop in first_hops(network.number, numbers, down).items() if hop != target
    }

    def check(awaited: int) -> None:
        if not network.hears(awaited) or any(note.get("counters") for note in network.notes.values()):
            spoilt = [(n, key) for n, note in network.notes.items() for key in note.get("counters", ())]
            one, other = (spoilt[0][0], int(spoilt[0][1].split()[1])) if spoilt else (network.number, awaited)
            raise ConnectionError(
                f"the link between {network.workers[one].name} and {network.workers[other].name} failed"
            )

    return Group(network, numbers, 0, check)


def _baseline(now: Measurement, original: Measurement | None, replace: bool) -> dict[str, Any]:
    findings = [vars(each) for each in judging.findings(now, now)]
    if findings:
        return {
            "code": FAULTY,
            "findings": findings,
            "error": "a faulty system is no baseline, so none was stored",
        }
    if original and not (replace or original.get("is_provisional")):
        return {
            "code": NO_BASELINE,
            "error": "these workers have a baseline already; pass --replace to take a new one",
        }
    return {"code": HEALTHY, "findings": [], "replaced": original and original["time"]}


def _check(now: Measurement, original: Measurement | None, folder: Path) -> dict[str, Any]:
    findings = [vars(each) for each in judging.findings(now, original or now)]
    if original is None:
        error = (
            f"these {len(now['workers'])} workers have no baseline; take one with `edgefuse health baseline`"
        )
        return {"code": FAULTY if findings else NO_BASELINE, "findings": findings, "error": error}
    later = [each for each in store.later(folder, original["time"]) if each["time"] != now["time"]]
    drifts = [vars(each) for each in judging.drifts(original, [*later, now])]
    return {
        "code": FAULTY if findings else HEALTHY,
        "findings": findings,
        "drift": drifts,
        "baseline": original,
    }
