"""Train d3rlpy as a JSON task says, and print its steady rate. Runs in d3rlpy's environment."""

import json
import sys
import time

import d3rlpy
import numpy as np
from d3rlpy.logging import NoopAdapterFactory


def load(path):
    arrays = np.load(path)
    names = ("observations", "actions", "rewards", "terminals", "timeouts")
    return d3rlpy.dataset.MDPDataset(*(arrays[name] for name in names))


def main(task):
    d3rlpy.seed(task["seed"])
    # Its default networks are 2x256, and it scales nothing by default.
    config = getattr(d3rlpy.algos, task["config"])(**task["settings"])
    epochs = config.create(device="cpu:0").fitter(
        load(task["data"]),
        n_steps=task["updates"],
        n_steps_per_epoch=task["updates_per_iteration"],
        logger_adapter=NoopAdapterFactory(),
        show_progress=False,
    )
    ends = [time.perf_counter() for _ in epochs]
    steady = (len(ends) - 1) * task["updates_per_iteration"] / (ends[-1] - ends[0])
    print(json.dumps({"updates_per_second": steady}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
