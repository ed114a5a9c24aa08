"""Constants, rules and functions: from a batch of named columns to an action for each row."""

import logging
import re
import traceback
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from offbeat.core import plugins
from offbeat.core.preprocessing import is_missing
from offbeat.core.spaces import ActionSpace, Discrete, Field, Label, Mixed, choices_of
from offbeat.errors import InputError, listing, printable, suggestion
from offbeat.policy.naming import in_a_row
from offbeat.policy.written.actions import check_width, literal, position_of, shown
from offbeat.policy.written.columns import Columns, shortest_decimals
from offbeat.policy.written.names import given_functions

logger = logging.getLogger(__name__)

ADD_COLUMN = "If the log has it, add it to the observation's columns with --column obs=A,B."
_WORD = r"""\s*('[^']*'|"[^"]*"|[^,]*?)\s*(?:,|$)"""
_functions: dict[str, Callable[..., Any]] = {}  # by token


class WrittenPolicy(ABC):
    """It holds no weights and no state, and knows nothing of masks."""

    action_fields: tuple[Field, ...] = ()  # by which a function may name the parts of an action

    def __init__(self, name: str) -> None:
        self.name = printable(name)
        self.advice = ADD_COLUMN  # for a column that it asks for in vain

    @abstractmethod
    def reads(self, names: Sequence[str]) -> list[str]:
        """Those of the columns that it needs."""

    @abstractmethod
    def act(self, columns: Columns, rows: int) -> np.ndarray:
        """(rows, parts) of labels or numbers, of which none is missing."""

    def _lacks(self, column: str, names: Sequence[str]) -> str:
        has = f"has only {listing(names, 30)}" if names else "has none"
        close = suggestion(column, names)
        hint = f" {close}" if close.startswith("Did") else ""
        return (
            f"{self.name}: {shown(column)} is no column of the observation, which {has}.{hint} "
            f"{self.advice}"
        ).rstrip()

    def _complete(self, actions: np.ndarray, columns: Columns, nothing: str, hint: str) -> None:
        gaps = np.isnan(actions) if actions.dtype.kind == "f" else np.zeros(actions.shape, bool)
        if actions.dtype == object:
            gaps = np.vectorize(lambda each: is_missing(each, in_words=False), [bool])(actions)
        if gaps.any():
            where = _where(columns, int(gaps.any(axis=1).argmax()))
            raise InputError(f"{self.name}: it gives {nothing}{where}. {hint}")


class Constant(WrittenPolicy):
    """With a `space`, the words are looked up among its labels."""

    def __init__(self, name: str, text: str, space: ActionSpace | None) -> None:
        super().__init__(name)
        text = text.strip()
        if isinstance(space, Discrete):  # its labels may hold commas
            words = [text]
        else:
            words = re.findall(_WORD, re.sub(r"^\[(.*)\]$", r"\1", text))[:-1]
        if not words or not all(words):
            raise InputError(f"{self.name}: name the action, as in always:1 or always:0.5,-0.5.")
        self._action = [literal(word) if word == _bare(word) else _bare(word) for word in words]
        if space:
            check_width(self.name, len(words), space)
            for part, choice in enumerate(choices_of(space)):
                self._action[part] = self._label(words[part], choice.labels)
            for entry in space.choices if isinstance(space, Mixed) else ():
                self._action[entry.entry] = self._label(words[entry.entry], entry.labels)

    def reads(self, names: Sequence[str]) -> list[str]:
        return []

    def act(self, columns: Columns, rows: int) -> np.ndarray:
        return np.tile(np.array(self._action, object), (rows, 1))

    def _label(self, word: str, labels: Sequence[Label]) -> Label:
        is_truth = isinstance(meant := literal(_bare(word)), bool)
        for value in (word, _bare(word), meant):
            at = position_of(value, labels)
            if at >= 0 and not (is_truth and len(labels) > 2 and type(labels[at]) is int):
                return labels[at]
        texts = list(map(str, labels))
        alike = [text for text in texts if text.casefold() == _bare(word).casefold()]
        hint = suggestion(alike[0] if alike else _bare(word), texts)
        raise InputError(f"{self.name}: there is no action {shown(_bare(word))}. {hint}")


class Rule(WrittenPolicy):
    """One SQL expression."""

    def __init__(self, name: str, sql: str) -> None:
        from offbeat.core.sql import rules

        super().__init__(name)
        self.sql = sql
        self._names: Sequence[str] = ()  # all that it was offered, for a message
        if not sql.strip():
            raise InputError(f"{self.name}: write an SQL expression after it, as in rule:age > 65.")
        with self._reported(()):
            for doubt in rules.checked(sql):
                logger.warning("%s: %s.", self.name, doubt)

    def reads(self, names: Sequence[str]) -> list[str]:
        from offbeat.core.sql import rules

        self._names = list(names)
        return rules.reads(self.sql, names)

    def act(self, columns: Columns, rows: int) -> np.ndarray:
        from offbeat.core.sql import rules

        used = {name: columns[name] for name in rules.reads(self.sql, list(columns))}
        with self._reported(self._names or list(columns)):
            actions, failure = rules.results(self.sql, used, rows)
        if failure:
            row, cause = failure
            raise InputError(f"{self.name}: it fails{_where(used, row)}: {cause}.")
        hint = (
            "Every row needs an action: give a CASE its ELSE, and a missing value a stand-in, "
            "as in coalesce(x, 0)."
        )
        self._complete(actions, used, "NULL or empty text", hint)
        return actions

    def check_words(self, categories: Mapping[str, Sequence[str]]) -> None:
        """Warns of text that a column is compared with, and never holds."""
        from offbeat.core.sql import rules

        known = {name.lower(): words for name, words in categories.items()}
        for name, word in rules.compared_words(self.sql):
            if word not in (words := known.get(name.lower(), [word])) or not word:
                hint = suggestion(word, filter(None, words)) if word else "Write IS NULL."
                logger.warning(
                    "%s: %s is never %s. %s", self.name, printable(name), shown(word), hint
                )

    @contextmanager
    def _reported(self, names: Sequence[str]) -> Iterator[None]:
        from offbeat.core.sql import expressions, rules

        try:
            yield
        except expressions.SqlError as error:
            if error.unknown is None:
                raise InputError(f"{self.name}: {error}.") from None
            lacks = self._lacks(rules.spelled_out(self.sql, error.unknown), names)
            raise InputError(f"{lacks} Text goes in single quotes.") from None


class Function(WrittenPolicy):
    """The user's own. This process calls the function itself, and any other a copy of it."""

    def __init__(self, name: str, target: str) -> None:
        super().__init__(name)
        self._target, self._token = target, uuid.uuid4().hex
        self._pickled: bytes | None = None
        _functions[self._token] = given_functions.get(name) or self._imported()

    def __getstate__(self) -> dict[str, Any]:
        import cloudpickle

        if self._pickled is None:
            function = _functions[self._token]
            plugins.send_with_tasks(function, getattr(function, "func", None))
            self._pickled = b""  # what cannot be copied may still be imported
            with suppress(Exception):
                self._pickled = cloudpickle.dumps(function)
        return vars(self)

    def reads(self, names: Sequence[str]) -> list[str]:
        return list(names)

    def act(self, columns: Columns, rows: int) -> np.ndarray:
        if not rows:
            return np.zeros((0, 0))
        # With no context, a function could not tell how many actions are wanted.
        batch = {name: _plain(values) for name, values in columns.items()} or {
            "obs": np.zeros((rows, 0))
        }
        function = self._function()
        try:
            result = function(batch)
        except (Exception, SystemExit) as error:
            key = error.args[0] if isinstance(error, KeyError) and error.args else None
            is_lookup = len(traceback.extract_tb(error.__traceback__)) == 2
            if isinstance(key, str) and key not in columns and is_lookup:
                raise InputError(
                    f"{self._lacks(key, list(columns))} It raised {_described(error)}."
                ) from error
            raise InputError(
                f"{self.name}: it raised {_described(error)}. It is given a batch: a dict from "
                "each column's name to an array with an entry for every row."
            ) from error
        actions = self._shaped(in_a_row(self.action_fields, result), rows)
        self._complete(actions, columns, "None, NaN or empty text", "Every row needs an action.")
        return actions

    def _shaped(self, result: Any, rows: int) -> np.ndarray:
        wanted = f"It has to return one action for each of the {rows:,} rows of its batch."
        try:
            # Left to itself, NumPy would turn a list's numbers into text if it also held words.
            actions = np.asarray(result, object if isinstance(result, list | tuple) else None)
            if actions.dtype == object and actions.ndim:
                cells = [each.tolist() if hasattr(each, "tolist") else each for each in actions]
                actions = np.array(cells, object)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{self.name}: its result is no array ({error}). {wanted}") from None
        if actions.shape[:1] != (rows,) or not actions.size:
            found = f"the shape {actions.shape}" if actions.ndim else shown(result)
            raise InputError(f"{self.name}: it returned {found}. {wanted}")
        actions = actions.reshape(rows, -1)
        if actions.dtype.kind in "biuf":
            return shortest_decimals(actions) if actions.dtype == np.float32 else actions
        cells = [each.item() if isinstance(each, np.generic) else each for each in actions.flat]
        for cell in cells:
            if not isinstance(cell, Label) and not is_missing(cell):
                raise InputError(f"{self.name}: it gives {shown(cell)}, which is no action.")
        return np.array(cells, object).reshape(rows, -1)

    def _function(self) -> Callable[..., Any]:
        if self._token not in _functions:
            import cloudpickle

            copy = self._pickled and cloudpickle.loads(self._pickled)
            _functions[self._token] = copy or self._imported()
        return _functions[self._token]

    def _imported(self) -> Callable[..., Any]:
        if not re.fullmatch(r"[^:/\\]+(?<!\.py):[^:]+", self._target):
            raise InputError(
                f"{self.name}: write it as python:MODULE:FUNCTION, such as python:ward:treat for "
                "the function treat in ward.py."
            )
        try:
            function: Callable[..., Any] = plugins.load(self._target)
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise InputError(f"{self.name}: its module raised {_described(error)}.") from error
        if not callable(function):
            raise InputError(f"{self.name}: it is no function, but {shown(function)}.")
        return function


def load_written(name: str, space: ActionSpace | None = None) -> WrittenPolicy:
    """Any written policy but uniform, which only a log or an environment gives a meaning."""
    kind, _, text = name.partition(":")
    if kind == "always":
        return Constant(name, text, space)
    return Rule(name, text) if kind == "rule" else Function(name, text)


def _bare(word: str) -> str:
    return word[1:-1] if len(word) > 1 and word[0] == word[-1] and word[0] in "'\"" else word


def _plain(values: np.ndarray) -> np.ndarray:
    """A copy, which the function may change."""
    return np.array(values.tolist(), object) if np.ma.is_masked(values) else np.array(values)


def _where(columns: Columns, row: int) -> str:
    cells = {name: values[row : row + 1].tolist()[0] for name, values in columns.items()}
    said = [
        f"{name} is {'missing' if is_missing(cell, in_words=False) else shown(cell)}"
        for name, cell in cells.items()
    ]
    return f" where {listing(said, 6)}" if said else ""


def _described(error: BaseException) -> str:
    """With the last line of the user's own that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [each for each in frames if not re.search(r"-packages|^<frozen", each.filename)]
    place = f", at line {own[-1].lineno} of {Path(own[-1].filename).name}" if own else ""
    return f"{type(error).__name__} ({printable(str(error), 300)}){place}"
