"""Searching settings with Ray Tune. It needs `pip install 'ray[tune]'`.

python examples/ray_tune.py runs/search
"""

import sys
from pathlib import Path

from ray import tune

from offbeat import Job, Trainer
from offbeat.runtime.startup import live_nodes, ray_session

LOG = Path(__file__).absolute().with_name("demo") / "cartpole.parquet"


def trial(settings, folder):
    job = Job(
        data=LOG,
        algo={"name": "marwil", "hidden": [64, 64], **settings},
        env="CartPole-v1",
        updates=600,
        dataset_num_iters_per_learner=300,
        evaluation={"every": 1},
        cpus_per_learner=1,
        out=folder / tune.get_context().get_trial_id(),
        mlflow={"enabled": False},
    )
    with Trainer(job) as trainer:
        while not trainer.done:
            result = trainer.train()
            if trainer.done:
                trainer.close()  # Tune may end a trial at its last report
            tune.report(result)


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    with ray_session():  # Tune would otherwise start a Ray that listens on every interface
        cores = int(sum(node.get("CPU", 0) for node in live_nodes().values()))
        results = tune.Tuner(
            tune.with_parameters(trial, folder=folder),
            param_space={"beta": tune.grid_search([0.0, 2.0])},
            # Each trial holds a CPU, and reading data needs one that none holds.
            tune_config=tune.TuneConfig(max_concurrent_trials=max(1, cores - 1)),
            run_config=tune.RunConfig(name="tune", storage_path=str(folder), verbose=0),
        ).fit()
    best = results.get_best_result("evaluation/return_mean", "max")
    score = best.metrics["evaluation/return_mean"]
    print(f"Best of {len(results)}: {best.config}, return {score:.1f}")
