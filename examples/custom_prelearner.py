"""A pre-learner of your own, which reshapes rewards with a frozen module, in a named trainer.

From this folder:

    python custom_prelearner.py runs/centred
"""

import sys
from pathlib import Path

import torch

from offbeat import OfflinePreLearner, build_trainer


class DistanceFromCentre(torch.nn.Module):
    """Stands for any trained model. `prelearner.module_state` would name its weights."""

    def forward(self, obs):
        return obs[:, 0].abs()


class StayCentred(OfflinePreLearner):
    def transform(self, episodes):
        cost = self.module(torch.tensor(episodes["next_obs"])).numpy()
        return super().transform(episodes.with_columns(reward=episodes["reward"] - 0.2 * cost))


def count_iterations(trainer, result):
    trainer.state["iterations"] += 1


CentredTrainer = build_trainer(
    "CentredTrainer",
    "iql",
    default_config={
        "algo.hidden": [64, 64],
        "prelearner": {"subclass": StayCentred, "module_spec": DistanceFromCentre},
    },
    initial_state=lambda trainer: {"iterations": 0},
    after_result=count_iterations,
)

if __name__ == "__main__":
    log = Path(__file__).with_name("demo") / "cartpole.parquet"
    result = CentredTrainer(data=log, env="CartPole-v1", updates=1500, out=sys.argv[1]).fit()
    print(f"Logged {result['logged_return_mean']:.1f}, learned {result['return_mean']:.1f}")
