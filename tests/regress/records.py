"""Records drawn from a seed, with noise like a shared machine's: each run has a speed, and some runs stall."""

import itertools

import numpy as np

from edgefuse.regress.record import Record, Sample

SECONDS = {"graph preparation": 0.02, "lowering": 0.1, "LLVM parse": 0.03, "LLVM optimise": 0.03}
SECONDS |= {"LLVM emit": 0.25, "tuning": 0.1, "other": 0.05}


def drawn(seed, slower=lambda workload, size, phase: 1, speed=1.0, noise=0.04, rounds=7, busy=0.02, **fields):
    random, samples = np.random.default_rng(seed), []
    for at, workload, size in itertools.product(range(rounds), ("first", "second"), (32, 96, 256)):
        machine = speed * random.lognormal(0, noise) * (1.5 if random.random() < 0.04 else 1)
        wall = {
            phase: seconds
            * (1 + size / 256)
            * machine
            * random.lognormal(0, noise)
            * slower(workload, size, phase)
            for phase, seconds in SECONDS.items()
        }
        control = 0.05 * speed * random.lognormal(0, 0.04)
        samples.append(
            Sample(workload, size, at, wall, wall, 0.01 * machine, {"kernels": 6}, 0, control, busy)
        )
    usual = {
        "time": 0.0,
        "method": {"process": "forked after the imports"},
        "cache": "cold",
        "hardware": {"cpu": "a CPU", "cores": 2},
        "control": "CPython",
        "packages": {"python": "3.11.7", "llvmlite": "0.50.0", "tqdm": "4.0"},
        "settings": {},
        "sources": {},
        "commit": None,
    }
    return Record(**usual | fields, samples=samples)
