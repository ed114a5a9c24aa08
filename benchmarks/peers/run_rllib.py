"""RLlib's IQL and BC through its offline pipeline, on a Ray from offbeat's private start-up.

It gets the settings that its documents advise for speed: a local learner, many updates a training
step, large reads, and the pre-learner's output held in memory.
"""

import json
import sys
import time

import gymnasium as gym
import numpy as np
import pyarrow.parquet as pq
from timing import finish, report_rate

from offbeat.runtime.startup import start_ray, stop_ray

UPDATES_A_STEP = 20


def prelearned_rows_per_second(algorithm, file):
    prelearner = algorithm.offline_data.prelearner_class(
        config=algorithm.config,
        spaces=algorithm.offline_data.spaces,
        module_spec=algorithm.offline_data.module_spec,
        module_state=algorithm.learner_group.get_weights(),
    )
    table = next(pq.ParquetFile(file).iter_batches(1024)).to_pydict()
    batch = {name: np.array(cells) for name, cells in table.items()}
    prelearner(batch)
    started = time.perf_counter()
    for _ in range(10):
        prelearner(batch)
    return 10 * 1024 / (time.perf_counter() - started)


def main(task):
    start_ray("local")
    from ray.rllib.algorithms.bc import BCConfig
    from ray.rllib.algorithms.iql import IQLConfig
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

    settings = task["algo"]
    first = next(pq.ParquetFile(task["data"]).iter_batches(1)).to_pylist()[0]
    config = (
        (IQLConfig() if settings["name"] == "iql" else BCConfig())
        .environment(
            observation_space=gym.spaces.Box(-1e9, 1e9, (len(first["obs"]),)),
            action_space=gym.spaces.Box(-1, 1, (len(first["actions"]),)),
        )
        .offline_data(
            input_=[task["data"]],
            dataset_num_iters_per_learner=UPDATES_A_STEP,
            materialize_mapped_data=task["materialize"],
            materialize_data=False,
            map_batches_kwargs={"concurrency": 1, "num_cpus": 1},
            iter_batches_kwargs={"prefetch_batches": 2},
        )
        .learners(num_learners=0)
        .training(train_batch_size_per_learner=task["batch_size"], gamma=settings["gamma"])
        .reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=0)
        .rl_module(
            model_config=DefaultModelConfig(
                fcnet_hiddens=settings["hidden"], fcnet_activation="relu"
            )
        )
    )
    algorithm = config.build_algo()

    def update():
        algorithm.train()
        return UPDATES_A_STEP

    result = report_rate(update, task["seconds"], warm_up=2 * UPDATES_A_STEP)
    result["prelearned_rows_per_second"] = prelearned_rows_per_second(algorithm, task["data"])
    algorithm.stop()
    stop_ray()
    finish(result)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
