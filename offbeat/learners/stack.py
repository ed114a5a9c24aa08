"""Several learners of one shape, trained as a single batched model on one stream."""

from collections.abc import Hashable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from types import MethodType

import torch
from torch import Tensor, nn

from offbeat.algos.base import Algorithm
from offbeat.errors import InputError, TrainingError
from offbeat.learners.learner import TorchLearner
from offbeat.learners.loop import Batches, update_members
from offbeat.learners.optimiser import point_at, views_of
from offbeat.learners.phase import Differentiated, Evaluated, Tensors, evaluate
from offbeat.learners.state import Report
from offbeat.learners.update import Lockstep

_OF_THE_STREAM = ("gamma", "top_fraction")
_OF_TORCH = vars(nn.Module()).keys() - {"training"}
_OWN = "*"  # before the name of an input that has a member axis


def shape_of(algorithm: Algorithm) -> Hashable:
    """Algorithms can share a stack if this is equal: if they differ only in real numbers.

    They also share their batches, which any setting of an algorithm that samples may change.
    """
    shared = vars(algorithm) if algorithm.has_sampler else _OF_THE_STREAM
    return type(algorithm), *(
        (name, float if isinstance(value, float) and name not in shared else repr(value))
        for name, value in vars(algorithm).items()
    )


class LearnerStack(Lockstep):
    """Losses and gradients have a leading member axis. The optimisers stay each learner's own.

    The learners' weights become views of the stack's, so each still reports, saves and acts as
    if it had trained alone. They must stand at the same update, and at one place in the stream.
    """

    def __init__(self, learners: Sequence[TorchLearner]) -> None:
        self.learners, self.members = list(learners), [each.update for each in learners]
        first, lead = learners[0], self.members[0]
        if len({(shape_of(each.algorithm), each.spec, each.updates) for each in learners}) > 1:
            raise InputError("The learners of a stack need one shape and one count of updates.")
        if len(set(map(structure_of, learners))) > 1:
            raise ValueError("their networks' attributes or their phases' timetables differ")
        stacked = self._stack_weights()
        self._tensors: Tensors = {}  # those that differ between members
        own = [member.network_tensors() for member in self.members]
        for name, tensor in own[0].items():
            if tensor in stacked:
                self._tensors[name] = stacked[tensor]
            elif not all(each[name].equal(tensor) for each in own):
                self._tensors[name] = torch.stack([each[name] for each in own])
        columns = {n: [vars(each.algorithm)[n] for each in learners] for n in vars(first.algorithm)}
        self._settings = {
            name: torch.tensor(values, device=first.device)
            for name, values in columns.items()
            if values.count(values[0]) < len(values)
        }
        self.gradients = [
            Differentiated(
                partial(self._evaluate, index),
                [stacked[each] for name in runner.phase.trains for each in lead.trainable[name]],
                [*self._tensors.values(), *self._settings.values()],
                first.precision,
                first.execution,
            )
            for index, runner in enumerate(lead.runners)
        ]
        self.graphs = first.execution.update(self._changed_tensors, lead.all_agree)

    def update_from_iterator(
        self, batches: Batches, num_iters: int
    ) -> list[Report | TrainingError]:
        return update_members(self.learners, self, batches, num_iters)

    def join(self, inputs: list[Tensors]) -> Tensors:
        return {_OWN + name: torch.stack([own[name] for own in inputs]) for name in inputs[0]}

    def part(self, values: Tensor) -> Sequence[Tensor]:
        return values.unbind()

    def _stack_weights(self) -> dict[Tensor, Tensor]:
        """Each trainable parameter of the first learner, and the same of all, stacked."""
        stacked: dict[Tensor, Tensor] = {}
        for name, parameters in self.members[0].trainable.items():
            rows = torch.stack([member.weights[name] for member in self.members])
            for member, row in zip(self.members, rows, strict=True):
                member.weights[name].set_(row)
                point_at(row, member.trainable[name])
            views = map(Tensor.detach, views_of(rows, parameters))
            stacked |= dict(zip(parameters, views, strict=True))
        return stacked

    def _evaluate(self, index: int, inputs: Tensors) -> Evaluated:
        algorithm, lead = self.learners[0].algorithm, self.members[0]
        phase = lead.runners[index].phase
        if self._settings and getattr(phase.loss, "__self__", None) is not algorithm:
            raise TypeError(f"the loss of the phase {phase.name} is no method of its algorithm")

        def of_member(tensors: Tensors, settings: Tensors, own: Tensors) -> Evaluated:
            member, own_phase = copy(algorithm), phase
            if settings:
                vars(member).update(settings)
                own_phase = replace(phase, loss=MethodType(phase.loss.__func__, member))  # type: ignore[attr-defined]
            call = partial(evaluate, own_phase, lead.networks, lead.total, inputs | own)
            result: Evaluated = torch.func.functional_call(_Caller(lead.networks), tensors, (call,))
            return result

        own = {name[1:]: values for name, values in inputs.items() if name.startswith(_OWN)}
        means, observed, shares = torch.vmap(of_member)(self._tensors, self._settings, own)
        return Evaluated(means, observed, {_OWN + name: each for name, each in shares.items()})

    def _changed_tensors(self) -> list[Tensor]:
        return [tensor for member in self.members for tensor in member.changed_tensors()]


def structure_of(learner: TorchLearner) -> str:
    """What a stack takes from its first member alone, such as a layer's rate of dropout."""
    update = learner.update
    attributes = [
        (type(module), {name: v for name, v in vars(module).items() if name not in _OF_TORCH})
        for module in nn.ModuleDict(update.networks).modules()
    ]
    timetables = [(each.phase.period, each.phase.start, each.phase.stop) for each in update.runners]
    return repr((attributes, timetables, [each.period for each in update.targets.values()]))


class _Caller(nn.ModuleDict):
    """Lets `functional_call` swap the weights of all the networks for the length of a loss."""

    def forward(self, call: partial[Evaluated]) -> Evaluated:
        return call()
