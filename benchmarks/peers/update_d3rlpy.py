"""d3rlpy's updates from offbeat's weights and batches. It runs in d3rlpy's own environment."""

import json
import sys

import d3rlpy
import numpy as np
import torch
from d3rlpy.torch_utility import TorchMiniBatch
from run_d3rlpy import configure
from timing import finish


def layers(impl):
    """Each weight under offbeat's name for it, with the copy that it is of."""
    modules = impl.modules
    actors = {"actor": modules.policy, "target_actor": modules.targ_policy}
    critics = {"critics": modules.q_funcs, "target_critics": modules.targ_q_funcs}
    networks = [(name, ..., each) for name, each in actors.items()]
    networks += [(name, *pair) for name, each in critics.items() for pair in enumerate(each)]
    for name, copy, network in networks:
        dense = [each for each in network.modules() if isinstance(each, torch.nn.Linear)]
        for number, layer in enumerate(dense):
            yield f"networks/{name}/body.{number}.weight", copy, layer.weight.data.T
            yield f"networks/{name}/body.{number}.bias", copy, layer.bias.data


def main(task):
    arrays = dict(np.load(task["arrays"]))
    kind, settings = configure(task["algo"], 10**9, is_discrete=False)
    algo = kind(gamma=task["algo"]["gamma"], **settings).create("cpu:0")
    algo.create_impl(arrays["obs"].shape[2:], arrays["action"].shape[2])
    for name, copy, values in layers(algo.impl):
        values.copy_(torch.tensor(arrays[name][copy]))
    for each in algo.impl.modules.q_funcs.modules() if task["plain_norm"] else ():
        if isinstance(each, torch.nn.LayerNorm):
            each.requires_grad_(False)
    losses = []
    for step in range(len(arrays["obs"])):
        own = {name: torch.tensor(each[step]) for name, each in arrays.items() if "/" not in name}
        ones = torch.ones(len(own["obs"]), 1)
        batch = TorchMiniBatch(
            observations=own["obs"],
            actions=own["action"],
            rewards=own["reward"][:, None],
            next_observations=own["next_obs"],
            next_actions=own["next_action"],
            returns_to_go=ones,
            terminals=ones * (own["discount"][:, None] == 0),
            intervals=ones,
            device="cpu:0",
        )
        losses.append(algo.impl.update(batch, step))
    gaps = {}
    for name, copy, values in layers(algo.impl):
        gap = np.abs(values.numpy() - arrays[f"after/{name}"][copy]).max()
        network = name.split("/")[1]
        gaps[network] = max(gaps.get(network, 0), float(gap))
    finish({"losses": losses, "gaps": gaps})


if __name__ == "__main__":
    d3rlpy.seed(0)
    main(json.loads(sys.argv[1]))
