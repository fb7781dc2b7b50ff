"""A stored profile of one real machine, so that tests of the roofline neither probe nor depend on this one."""

import json
from pathlib import Path

import torch

from edgefuse.machine import probe, stored

(SAMPLE,) = (Path(__file__).parent / "machine/version_1/machines").iterdir()


def install():
    """As the profile of this machine, in the test's cache folder."""
    identity = stored.identity(probe.bench_for(torch.device("cpu")))
    path = stored.MachineProfile(identity).path
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(json.loads(SAMPLE.read_text()) | {"machine": identity}))
    return stored.load(identity)
