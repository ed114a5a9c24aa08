"""Train d3rlpy with offbeat's settings, given as JSON. It runs in d3rlpy's own environment."""

import json
import sys
import time
from dataclasses import dataclass
from itertools import pairwise

import d3rlpy
import gymnasium
import numpy as np
import torch
from d3rlpy import algos, preprocessing
from d3rlpy.logging import NoopAdapterFactory
from d3rlpy.models import EncoderFactory, VectorEncoderFactory
from d3rlpy.models.torch import Encoder
from d3rlpy.optimizers import AdamFactory, CosineAnnealingLRFactory
from timing import finish, report_rate


class Pixels(Encoder):
    """The layers that offbeat has for 84 x 84 frames, up to its last hidden one."""

    def __init__(self, frames, hidden):
        super().__init__()
        nn, layers = torch.nn, []
        for depths in pairwise((frames, 16, 32, 64, 64)):
            layers += [nn.Conv2d(*depths, 3, stride=2, padding=1), nn.ReLU()]
        layers += [nn.Flatten(), nn.Linear(64 * 6 * 6, 128), nn.LayerNorm(128), nn.Tanh()]
        for widths in pairwise((128, *hidden)):
            layers += [nn.Linear(*widths), nn.ReLU()]
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        return self.layers(x)


@dataclass
class PixelsFactory(EncoderFactory):
    hidden: list[int]

    def create(self, observation_shape):
        return Pixels(observation_shape[0], self.hidden)

    @staticmethod
    def get_type():
        return "pixels"


def load(path, n_step, gamma, history=1):
    picker = d3rlpy.dataset.MultiStepTransitionPicker(n_step, gamma) if n_step > 1 else None
    picker = d3rlpy.dataset.FrameStackTransitionPicker(history) if history > 1 else picker
    if path.endswith(".h5"):
        with open(path, "rb") as file:  # noqa: PTH123
            episodes = d3rlpy.dataset.load_v1(file)
        return d3rlpy.dataset.create_infinite_replay_buffer(episodes, transition_picker=picker)
    arrays = np.load(path)
    names = ("observations", "actions", "rewards", "terminals", "timeouts")
    kind = "DISCRETE" if arrays["actions"].dtype.kind == "i" else "CONTINUOUS"
    return d3rlpy.dataset.MDPDataset(
        *(arrays[name] for name in names),
        transition_picker=picker,
        action_space=d3rlpy.ActionSpace[kind],
    )


def configure(ours, updates, is_discrete):
    """d3rlpy's config class, and the arguments that make it as like `ours` as it can be."""
    encoder = VectorEncoderFactory(ours["hidden"])
    steps = updates // ours.get("actor_period", 1)  # its schedules count the optimiser's steps
    cosine = AdamFactory(lr_scheduler_factory=CosineAnnealingLRFactory(steps))
    name, single = ours["name"], {"encoder_factory": encoder, "optim_factory": cosine}
    if name == "bc":
        return algos.BCConfig, single | {"learning_rate": ours["lr"]}
    if is_discrete:
        # It has only hard target updates; this period gives the same lag as our soft ones.
        single["target_update_interval"] = round(ours["target_period"] / ours["tau"])
        if name == "cql":
            return algos.DiscreteCQLConfig, single | {
                "learning_rate": ours["critic_lr"],
                "alpha": ours["penalty"],
            }
        own = {"action_flexibility": ours["threshold"], "beta": ours["logit_penalty"]}
        return algos.DiscreteBCQConfig, single | own | {
            "learning_rate": ours["lr"],
            "share_encoder": False,
        }
    settings = {
        "actor_encoder_factory": encoder,
        "critic_encoder_factory": VectorEncoderFactory(
            ours["hidden"], use_layer_norm=name == "rebrac"
        ),
        "actor_optim_factory": AdamFactory() if name == "cql" else cosine,
    }
    if name == "iql":
        settings["value_encoder_factory"] = encoder
    if name == "cql":
        settings |= {"alpha_learning_rate": 0.0, "temp_learning_rate": ours["actor_lr"]}
    td3 = {
        "target_noise": "target_smoothing_sigma",
        "noise_clip": "target_smoothing_clip",
        "actor_period": "update_actor_interval",
    }
    kind, names = {
        "iql": (
            algos.IQLConfig,
            {"expectile": "expectile", "beta": "weight_temp", "weight_cap": "max_weight"},
        ),
        "cql": (algos.CQLConfig, {"penalty": "conservative_weight", "samples": "n_action_samples"}),
        "awac": (algos.AWACConfig, {"temperature": "lam"}),
        "td3bc": (algos.TD3PlusBCConfig, td3 | {"alpha": "alpha"}),
        "rebrac": (
            algos.ReBRACConfig,
            td3 | {"actor_penalty": "actor_beta", "critic_penalty": "critic_beta"},
        ),
    }[name]
    names |= {"tau": "tau", "actor_lr": "actor_learning_rate", "critic_lr": "critic_learning_rate"}
    return kind, settings | {theirs: ours[own] for own, theirs in names.items()}


def scalers(dataset, env, reward_scale=None):
    rewards = np.concatenate([episode.rewards for episode in dataset.episodes])
    size = float(np.mean(rewards**2) ** 0.5)
    found = {
        "observation_scaler": preprocessing.StandardObservationScaler(),
        "reward_scaler": preprocessing.MultiplyRewardScaler(1 / (reward_scale or size)),
    }
    if not env and dataset.dataset_info.action_space != d3rlpy.ActionSpace.DISCRETE:
        found["action_scaler"] = preprocessing.MinMaxActionScaler()
    elif env and isinstance(space := env.action_space, gymnasium.spaces.Box):
        found["action_scaler"] = preprocessing.MinMaxActionScaler(space.low, space.high)
    return found


def episode_return(algo, env, seed):
    obs, total, is_over = env.reset(seed=seed)[0], 0.0, False
    while not is_over:
        obs, reward, *ends, _ = env.step(algo.predict(obs[None].astype(np.float32))[0])
        total, is_over = total + float(reward), any(ends)
    return total


def main(task):
    d3rlpy.seed(task["seed"])
    history = task.get("history", 1)
    dataset = load(task["data"], task.get("n_step", 1), task["algo"]["gamma"], history)
    env = task.get("env") and gymnasium.make(task["env"])
    learns = env or task.get("save")  # otherwise only its speed is measured
    is_discrete = dataset.dataset_info.action_space == d3rlpy.ActionSpace.DISCRETE
    updates, period = (
        (task["updates"], 100) if learns else (10**6, 5 if task["algo"]["name"] == "cql" else 50)
    )
    kind, settings = configure(task["algo"], updates, is_discrete)
    # Scaling each batch would slow it down.
    settings |= scalers(dataset, env, task.get("reward_scale")) if learns else {}
    if history > 1:
        settings["encoder_factory"] = PixelsFactory(task["algo"]["hidden"])
        settings["observation_scaler"] = preprocessing.PixelObservationScaler()
        d3rlpy.models.register_encoder_factory(PixelsFactory)
    times = []
    algo = kind(batch_size=task["batch_size"], gamma=task["algo"]["gamma"], **settings).create(
        "cpu:0"
    )
    epochs = algo.fitter(
        dataset,
        n_steps=updates,
        n_steps_per_epoch=period,
        logger_adapter=NoopAdapterFactory(),
        show_progress=False,
        save_interval=updates,
        callback=lambda *_: times or times.append(time.time()),
    )
    if not learns:
        return finish(
            report_rate(lambda: next(epochs) and period, task["seconds"], 2 * period, times)
        )
    for _ in epochs:
        pass
    if not env:
        algo.save_policy(task["save"])
        return finish({})
    returns = [episode_return(algo, env, seed) for seed in range(task["episodes"])]
    return finish({"return_mean": float(np.mean(returns))})


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
