"""TorchRL's IQL loss with its replay buffer, and a fused Adam."""

import json
import sys

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule
from timing import finish, report_rate
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.modules import MLP, IndependentNormal, ProbabilisticActor, ValueOperator
from torchrl.objectives import IQLLoss, SoftUpdate


def main(task):
    settings = task["algo"]
    arrays = {name: torch.from_numpy(values) for name, values in np.load(task["data"]).items()}
    obs, action, ended = arrays["observations"], arrays["actions"], arrays["terminals"][:, None] > 0
    later = {"observation": obs.roll(-1, 0), "reward": arrays["rewards"][:, None].float()}
    later |= {"terminated": ended, "done": ended}
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(len(obs)), batch_size=task["batch_size"]
    )
    buffer.extend(TensorDict({"observation": obs, "action": action, "next": later}, len(obs)))

    def mlp(inputs, outputs):
        return MLP(inputs, outputs, num_cells=settings["hidden"], activation_class=torch.nn.ReLU)

    n, m = obs.shape[1], action.shape[1]
    body = torch.nn.Sequential(mlp(n, m), torch.nn.Tanh(), AddStateIndependentNormalScale(m))
    actor = ProbabilisticActor(
        TensorDictModule(body, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=IndependentNormal,
    )
    loss = IQLLoss(
        actor,
        ValueOperator(mlp(n + m, 1), ["observation", "action"]),
        ValueOperator(mlp(n, 1), ["observation"]),
        loss_function="l2",
        temperature=settings["beta"],
        expectile=settings["expectile"],
    )
    loss.make_value_estimator(gamma=settings["gamma"])
    targets = SoftUpdate(loss, tau=settings["tau"])
    adam = torch.optim.Adam(loss.parameters(), 3e-4, fused=True)

    def update():
        losses = loss(buffer.sample())
        (losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_value"]).backward()
        adam.step()
        adam.zero_grad()
        targets.step()
        return 1

    finish(report_rate(update, task["seconds"], warm_up=30))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
