"""One contender on one workload: `python -m benchmarks.workloads.process CONTENDER CASE STEPS` prints its figures."""

import json
import math
import sys
import warnings

import torch

from benchmarks.contender import limit_memory, time_steps
from benchmarks.workloads import build


def main(contender: str, case: str, steps: str) -> None:
    warnings.simplefilter("ignore")
    limit_memory()
    step, model = build(case)
    if contender == "compile":
        model.compile()
    norms: list[float] = []

    def train() -> float:
        loss = step()
        if not norms:
            norms.extend(each.grad.norm().item() for each in model.parameters() if each.grad is not None)
        return loss

    figures = time_steps(train, contender, torch.device("cpu"), int(steps))
    print(json.dumps(figures | {"first_gradient_norm": math.hypot(*norms)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
