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
from offbeat.learners.fast.graphs import Graphs, Inputs
from offbeat.learners.learner import Batches, TorchLearner
from offbeat.learners.optimiser import point_at, views_of
from offbeat.learners.phase import COUNT, Differentiated, Evaluated, Tensors, evaluate
from offbeat.learners.report import Report
from offbeat.learners.update import Due

_OF_THE_STREAM = ("gamma", "top_fraction")


def shape_of(algorithm: Algorithm) -> Hashable:
    """Algorithms can share a stack if this is equal: if they differ only in real numbers."""
    return type(algorithm), *(
        (name, float if isinstance(value, float) and name not in _OF_THE_STREAM else repr(value))
        for name, value in vars(algorithm).items()
    )


class LearnerStack:
    """Losses and gradients have a leading member axis. The optimisers stay each learner's own.

    The learners' weights become views of the stack's, so each still reports, saves and acts as
    if it had trained alone. They must stand at the same update, and at one place in the stream.
    """

    def __init__(self, learners: Sequence[TorchLearner]) -> None:
        self.learners, self._updates = list(learners), [each.update for each in learners]
        first, lead = learners[0], self._updates[0]
        if len({(shape_of(each.algorithm), each.spec, each.updates) for each in learners}) > 1:
            raise InputError("The learners of a stack need one shape and one count of updates.")
        stacked = self._stack_weights()
        self._tensors: Tensors = {}  # those that differ between members
        own = [update.network_tensors() for update in self._updates]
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
        self._shared: set[str] = set()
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
        self.graphs = lead.graphs and Graphs(self._changed_tensors, lead.all_agree)

    def update_from_iterator(
        self, batches: Batches, num_iters: int
    ) -> list[Report | TrainingError]:
        """Each learner's report or, if it diverged, its error. That harms none of the others."""
        first = self.learners[0]
        stretch = first.run(self._update, batches, num_iters)
        outcomes: list[Report | TrainingError] = []
        for learner in self.learners:
            if learner is not first:
                learner.follow(first)
            try:
                outcomes.append(learner.report(stretch))
            except TrainingError as error:
                outcomes.append(error)
        return outcomes

    def _stack_weights(self) -> dict[Tensor, Tensor]:
        """Each trainable parameter of the first learner, and the same of all, stacked."""
        stacked: dict[Tensor, Tensor] = {}
        for name, parameters in self._updates[0].trainable.items():
            rows = torch.stack([update.weights[name] for update in self._updates])
            for update, row in zip(self._updates, rows, strict=True):
                update.weights[name].set_(row)
                point_at(row, update.trainable[name])
            views = map(Tensor.detach, views_of(rows, parameters))
            stacked |= dict(zip(parameters, views, strict=True))
        return stacked

    def _update(self, batch: Inputs) -> None:
        due, *_ = [update.begin() for update in self._updates]
        noise = [each.noise(due.phases, len(batch["obs"]), each.count) for each in self._updates]
        inputs = {**batch, **{name: torch.stack([n[name] for n in noise]) for name in noise[0]}}
        self._shared = {*batch, COUNT}
        if self.graphs:
            self.graphs.run(due, partial(self._apply, due), inputs)
        else:
            self._apply(due, inputs)
        for update in self._updates:
            update.count += 1

    def _apply(self, due: Due, inputs: Inputs) -> None:
        lead = self._updates[0]
        columns = {**inputs, COUNT: lead.device_count}
        for index in due.phases:
            for name in lead.running:
                columns[f"running/{name}"] = torch.stack([u.running[name] for u in self._updates])
            gradient = self.gradients[index]
            messages, means, shares = gradient(columns, lead.count)
            for update, message, own in zip(self._updates, messages, means, strict=True):
                update.runners[index].descend(message, lead.device_count, update.running)
                update.runners[index].add_metrics(gradient.metric_names, own)
            columns |= shares
            self._shared -= shares.keys()
        for update in self._updates:
            update.move_targets(due.targets)

    def _evaluate(self, index: int, inputs: Tensors) -> Evaluated:
        algorithm, lead = self.learners[0].algorithm, self._updates[0]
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

        own = {name: values for name, values in inputs.items() if name not in self._shared}
        result: Evaluated = torch.vmap(of_member)(self._tensors, self._settings, own)
        return result

    def _changed_tensors(self) -> list[Tensor]:
        return [tensor for update in self._updates for tensor in update.changed_tensors()]


class _Caller(nn.ModuleDict):
    """Lets `functional_call` swap the weights of all the networks for the length of a loss."""

    def forward(self, call: partial[Evaluated]) -> Evaluated:
        return call()
