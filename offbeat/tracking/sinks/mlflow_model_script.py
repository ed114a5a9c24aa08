"""The code of a logged model. MLflow copies this file, and runs it on loading."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel


class PolicyModel(PythonModel):
    _skip_type_hint_validation = True

    def load_context(self, context: Any) -> None:
        sys.path.append(context.artifacts["code"])  # last, so that an installed offbeat wins
        from offbeat import load_policy

        self._policy = load_policy(context.artifacts["policy"])

    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]
        # MLflow would take type hints for a signature, and warn of these.
        if getattr(self._policy, "initial_state", None):  # an older offbeat's policies lack it
            raise ValueError(
                "The policy carries a state from step to step, and this model takes each row "
                "alone. Use policy.episode(), offbeat serve or offbeat export."
            )
        if hasattr(model_input, "columns"):
            columns = {name: _nested(cells.tolist()) for name, cells in model_input.items()}
            # Only the frame itself can tell how many rows there are, if no column is observed.
            has_context = self._policy.spec.observations.shape != (0,)
            model_input = columns if columns and has_context else model_input
        actions = self._policy.act(model_input)
        return pd.DataFrame(dict(_leaves(actions))) if isinstance(actions, dict) else actions


def _leaves(named: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, values in named.items():
        if isinstance(values, dict):
            yield from _leaves(values, f"{prefix}{key}.")
        else:
            yield prefix + key, values.tolist()


def _nested(cells: Any) -> Any:
    """MLflow hands over arrays of arrays, which NumPy would not stack."""
    is_ragged = isinstance(cells, list) or getattr(cells, "dtype", None) == np.dtype(object)
    return [_nested(cell) for cell in cells] if is_ragged else cells


set_model(PolicyModel())
