"""Cross-fitting boosted trees with LightGBM."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offbeat.algos.one_step.fitting.rows import Log, Rows
from offbeat.algos.one_step.models.forest import Forest
from offbeat.algos.one_step.models.inputs import Choices, in_pieces, pairs
from offbeat.algos.one_step.models.links import FORBIDDEN, taken

# Each row's loss, and its first and second derivatives by the scores.
_Slopes = Callable[[Tensor, Rows, Tensor], tuple[Tensor, Tensor, Tensor]]

_ROUNDS, _MOST_TREES, _PATIENCE, _LATER_ROUNDS = 300, 1000, 10, 100
_SETTINGS: dict[str, Any] = {
    "objective": "none",
    "learning_rate": 0.1,
    "num_leaves": 16,
    "max_depth": 6,  # a `Forest` holds complete trees
    "lambda_l2": 30,
    "min_data_in_leaf": 10,
    "max_delta_step": 5,
    "use_missing": False,
    "feature_pre_filter": False,
    "num_threads": 1,  # the copies share the cores, since OpenMP's threads spin on a busy machine
    "deterministic": True,
    "force_col_wise": True,
    "verbosity": -1,
}

# A split has to gain more than noise can. Boosting then goes on longer where an action is never
# taken, and drives its chance nearer to 0. For rewards that would hide interactions.
_FOR_CHOICES = {"min_gain_to_split": 8, "learning_rate": 0.2, "lambda_l2": 3}


class TreesFit:
    """A copy for each fold says when to stop, and one more, which sees every row, is shipped.

    With `each_action`, a fixed set of actions has trees of the context for each. Otherwise the
    action is columns like any other. With `is_choice` the scores are logits of the taken action.
    """

    def __init__(self, log: Log, rows: Rows, each_action: bool, is_choice: bool = False) -> None:
        self._outputs = log.layout.actions if each_action else 1
        self._is_choice, self._seed = is_choice, log.source.seed % 2**31
        width = len(log.layout.context_names) if each_action else math.inf
        self._levels = {at: count for at, count in log.layout.levels.items() if at < width}
        self._stages: list[list[tuple[Any, int]]] = [[] for _ in range(log.folds + 1)]
        self._grow(rows, min(_ROUNDS, max(_MOST_TREES // self._outputs, 20)))

    def held_out(self, rows: Rows) -> Tensor:
        """(rows, places), each row by the copy that did not see it."""
        found = torch.zeros(rows.choices.mask.shape)
        for fold in rows.fold.unique().tolist():
            found[rows.fold == fold] = self._scores(fold, rows.choices.take(rows.fold == fold))
        return found

    def absorb(self, rows: Rows, span: tuple[float, float]) -> None:
        """Go on boosting with the rows that make up this `span` of the whole log."""
        self._grow(rows, math.ceil(_LATER_ROUNDS * (span[1] - span[0])))

    def shipped(self) -> Forest:
        trees = [
            tree["tree_structure"]
            for booster, rounds in self._stages[-1]
            for tree in booster.dump_model(rounds)["tree_info"]
        ]
        blank = [{"leaf_value": 0.0}] * self._outputs
        return Forest().of(trees or blank, self._levels, self._outputs)

    def _table(self, choices: Choices) -> np.ndarray:
        table = choices.context.clone() if self._outputs > 1 else pairs(choices).flatten(0, 1)
        table[:, list(self._levels)] += 1  # LightGBM takes no code below 0
        return table.numpy()

    def _scores(self, copy: int, choices: Choices) -> Tensor:
        def score(part: Choices) -> Tensor:
            total, table = np.zeros(part.mask.shape, np.float32), self._table(part)
            for booster, rounds in self._stages[copy]:
                found = booster.predict(table, num_iteration=rounds, raw_score=True, num_threads=1)
                total += found.reshape(total.shape)
            return torch.from_numpy(total)

        return in_pieces(score, choices)

    def _grow(self, rows: Rows, most: int) -> None:
        import lightgbm

        if self._outputs == 1 and not self._is_choice:
            rows = rows.at_action()
        settings = _SETTINGS | {"num_class": self._outputs, "seed": self._seed}
        settings |= _FOR_CHOICES if self._is_choice else {}
        table = self._table(rows.choices)
        if (table == table[0]).all() or len(table) < 2 * _SETTINGS["min_data_in_leaf"]:
            return
        binned = lightgbm.Dataset(
            table, np.zeros(len(table)), categorical_feature=list(self._levels), params=settings
        ).construct()
        slopes, copies = _of_choice if self._is_choice else _of_reward, []
        for fold in range(len(self._stages)):
            start = self._scores(fold, rows.choices)
            copies.append(_Copy(lightgbm.Booster(settings, binned), rows, fold, start, slopes))
        losses: list[float] = []
        with ThreadPoolExecutor(torch.get_num_threads(), initializer=_hush) as pool:
            # A round reports the loss that it started from.
            while len(losses) <= most and len(losses) - np.argmin(losses or [0]) <= _PATIENCE:
                losses.append(sum(pool.map(_Copy.boost, copies)))
        if rounds := int(np.argmin(losses)):
            for stages, copy in zip(self._stages, copies, strict=True):
                stages.append((copy.booster.free_dataset(), rounds))


class _Copy:
    """All copies share the binned rows. Those of its own fold count for nothing in this one."""

    def __init__(self, booster: Any, rows: Rows, fold: int, start: Tensor, slopes: _Slopes) -> None:
        self.booster, self._rows, self._start, self._slopes = booster, rows, start, slopes
        self._own = rows.weight * (rows.fold == fold)
        self._seen, self._loss = (rows.weight - self._own).unsqueeze(1), 0.0
        self._is_taken = (torch.arange(start.shape[1]) == rows.action.unsqueeze(1)).float()

    def boost(self) -> float:
        self.booster.update(fobj=self._objective)
        return self._loss

    def _objective(self, found: np.ndarray, _: Any) -> list[np.ndarray]:
        scores = self._start + torch.tensor(found).float().view_as(self._start)
        losses, *slopes = self._slopes(scores, self._rows, self._is_taken)
        self._loss = float((losses * self._own).sum(dtype=torch.float64))
        return [(each * self._seen).reshape(found.shape).numpy() for each in slopes]


def _of_reward(scores: Tensor, rows: Rows, is_taken: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    misses = (scores - rows.target.unsqueeze(1)) * is_taken
    return misses.square().sum(1), misses, is_taken


def _of_choice(scores: Tensor, rows: Rows, is_taken: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    logs = scores.masked_fill(~rows.choices.mask, FORBIDDEN).log_softmax(1)
    chances = logs.exp()
    return -taken(logs, rows.action), chances - is_taken, chances * (1 - chances)


def _hush() -> None:
    """LightGBM keeps its verbosity for each thread, and sets it only as it reads settings."""
    import lightgbm

    lightgbm.Dataset(np.zeros((1, 1)), params={"verbosity": -1, "num_threads": 1}).construct()
