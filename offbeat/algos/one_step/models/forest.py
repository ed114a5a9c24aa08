"""Boosted trees as tables, which a few gathers evaluate."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from offbeat.algos.one_step.models.inputs import Choices, looked_up, pairs
from offbeat.algos.one_step.models.stored import Stored

Node = Mapping[str, Any]  # as LightGBM dumps it
_TREES_AT_ONCE = 32


class Forest(Stored):
    """Each tree is complete: node n, counted from 1, has the children 2n and 2n + 1.

    A node that tests a category has a stretch of `goes_right`, with an entry for each code from -1.
    """

    column: Tensor  # (trees, nodes)
    threshold: Tensor
    stretch: Tensor  # where it begins, or 0 for a number
    goes_right: Tensor
    leaves: Tensor  # (trees, leaves)
    adds_to: Tensor  # (trees, outputs): 1 for the tree's own output

    def of(self, trees: Sequence[Node], levels: Mapping[int, int], outputs: int = 1) -> Self:
        """The trees take turns among the outputs. They saw each category's code plus 1."""
        width = 2 ** max(1, *map(_depth, trees))
        column, stretch = np.zeros((2, len(trees), width), np.int64)
        threshold, leaves = np.zeros((2, len(trees), width), np.float32)
        goes_right = [np.zeros(1, bool)]

        def place(tree: int, at: int, node: Node, used: int) -> int:
            if "leaf_value" in node:
                below = width >> (at.bit_length() - 1)
                leaves[tree, at * below - width :][:below] = node["leaf_value"]
                return used
            column[tree, at] = node["split_feature"]
            if node["decision_type"] == "==":
                codes = np.arange(levels[node["split_feature"]] + 1)
                goes_right.append(~np.isin(codes, list(map(int, node["threshold"].split("||")))))
                stretch[tree, at], used = used, used + len(codes)
            else:
                threshold[tree, at] = _rounded_down(node["threshold"])
            used = place(tree, 2 * at, node["left_child"], used)
            return place(tree, 2 * at + 1, node["right_child"], used)

        used = 1
        for tree, root in enumerate(trees):
            used = place(tree, 1, root, used)
        tables = {"column": column, "threshold": threshold, "stretch": stretch, "leaves": leaves}
        tables["goes_right"] = np.concatenate(goes_right)
        tables["adds_to"] = np.eye(outputs, dtype=np.float32)[np.arange(len(trees)) % outputs]
        return self.holding(**{name: torch.tensor(each) for name, each in tables.items()})

    def forward(self, choices: Choices) -> Tensor:
        if self.adds_to.shape[1] > 1:
            return self.sums(choices.context)
        return self.sums(pairs(choices).flatten(0, 1)).view(choices.mask.shape)

    def sums(self, table: Tensor) -> Tensor:
        """From (rows, columns) to (rows, outputs)."""
        count, width = self.leaves.shape
        total = torch.zeros(table.shape[0], self.adds_to.shape[1])
        step = count if torch.compiler.is_exporting() else _TREES_AT_ONCE  # a graph unrolls loops
        for first in range(0, count, step):
            roots = width * torch.arange(first, min(first + step, count))
            node = torch.ones(table.shape[0], len(roots), dtype=torch.int64)
            for _ in range(width.bit_length() - 1):
                node = 2 * node + self._turns_right(table, roots + node)
            found = looked_up(self.leaves.flatten(), roots - width + node)
            total = total + found @ self.adds_to[first : first + step]
        return total

    def _turns_right(self, table: Tensor, nodes: Tensor) -> Tensor:
        value = table.gather(1, looked_up(self.column.flatten(), nodes))
        is_above = value > looked_up(self.threshold.flatten(), nodes)
        if len(self.goes_right) == 1:
            return is_above.long()
        stretch = looked_up(self.stretch.flatten(), nodes)
        is_number = stretch == 0
        entry = stretch + torch.where(is_number, 0, value + 1).long()
        return ((is_above & is_number) | looked_up(self.goes_right, entry)).long()


def _depth(node: Node) -> int:
    if "leaf_value" in node:
        return 0
    return 1 + max(_depth(node["left_child"]), _depth(node["right_child"]))


def _rounded_down(threshold: float) -> np.float32:
    """So that each float32 falls on the side that it does of the float64 threshold."""
    near = np.float32(np.clip(threshold, -3e38, 3e38))
    return near if float(near) <= threshold else np.nextafter(near, np.float32(-np.inf))
