"""Cross-fitting: a network has a copy for each fold of the episodes, which never trains on it."""

import torch
from torch import Tensor

FOLDS = 3
CLOCK_SIZE = 3  # the numbers that tell a network the time step


def is_other_fold(fold: Tensor) -> Tensor:
    """(folds, rows): whether that copy trains on the row."""
    return torch.arange(FOLDS, device=fold.device).unsqueeze(1) != fold


def mean_over_other_folds(per_copy: Tensor, fold: Tensor) -> Tensor:
    """From (folds, rows) to rows."""
    return (per_copy * is_other_fold(fold)).sum(0) / (FOLDS - 1)


def of_own_fold(per_copy: Tensor, fold: Tensor) -> Tensor:
    """Each row's values from the copy that has not seen it."""
    return per_copy[fold.long(), torch.arange(len(fold))]
