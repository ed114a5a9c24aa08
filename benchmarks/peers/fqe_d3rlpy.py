"""d3rlpy's FQE of exported policies, with our estimator's widths, rates and updates."""

import json
import sys
from dataclasses import dataclass

import d3rlpy
import numpy as np
import torch
from d3rlpy.logging import NoopAdapterFactory
from d3rlpy.models import VectorEncoderFactory
from d3rlpy.ope import FQE, FQEConfig
from d3rlpy.preprocessing import StandardObservationScaler
from run_d3rlpy import load
from timing import finish


@dataclass
class Frozen:
    """What FQE asks of an algorithm: the best action for a batch of its scaled observations."""

    module: torch.nn.Module
    scaler: StandardObservationScaler

    @property
    def impl(self):
        return self

    def predict_best_action(self, scaled):
        return torch.from_numpy(self.predict(self.scaler.reverse_transform(scaled).numpy()))

    def predict(self, obs):
        return self.module(torch.tensor(obs, dtype=torch.float32)).numpy()


def main(task):
    dataset, scores = load(task["data"], 1, task["gamma"]), []
    starts = np.array([episode.observations[0] for episode in dataset.episodes])
    scaler = StandardObservationScaler()
    scaler.fit_with_transition_picker(dataset.episodes, dataset.transition_picker)
    for file in task["policies"]:
        d3rlpy.seed(0)
        policy = Frozen(torch.export.load(file).module(), scaler)
        config = FQEConfig(
            encoder_factory=VectorEncoderFactory([128, 64]),
            batch_size=256,
            learning_rate=2e-3,
            target_update_interval=5,
            gamma=task["gamma"],
            observation_scaler=scaler,
        )
        fqe = FQE(policy, config, "cpu:0")
        quiet = {"logger_adapter": NoopAdapterFactory(), "show_progress": False}
        fqe.fit(dataset, task["updates"], task["updates"], **quiet)
        scores.append(float(fqe.predict_value(starts, policy.predict(starts)).mean()))
    finish({"scores": scores})


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
