"""The errors offbeat raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec


class OffbeatError(Exception):
    """A failure whose message is written for the user and needs no traceback."""


class InputError(OffbeatError, ValueError):
    """Bad data or configuration. The message names the file, row or setting."""


class MissingColumn(InputError):
    """A data option names a column that the log does not have."""


class SettingError(InputError):
    """A problem with one setting; `path` leads to it from the group that raised."""

    def __init__(self, path: tuple[str, ...], problem: str) -> None:
        super().__init__(path, problem)
        self.path, self.problem = path, problem

    def __str__(self) -> str:
        if not self.path:
            return self.problem
        return f"Setting {printable('.'.join(self.path))}: {self.problem}"


class TrainingError(OffbeatError, RuntimeError):
    """A job failed while running."""


class WorkerLost(TrainingError):
    """A learner, reader or node died or stuck. Going back to a checkpoint may get past it."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence offering the choice closest to a mistyped word, or else all the choices."""
    known = list(choices)
    if close := get_close_matches(word, known, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {listing(known, most=30)}."


def listing(names: Iterable[object], most: int = 12, width: int = 80) -> str:
    """Names joined by commas, cut short when there are many."""
    shown = [printable(str(name), width) for name in names]
    extra = len(shown) - most
    return ", ".join(shown[:most]) + (f" and {extra} more" if extra > 0 else "")


def printable(text: str, most: int = 80) -> str:
    """A user's text, shortened, and escaped if it could drive a terminal."""
    short = text if len(text) <= most else text[: most - 3] + "..."
    return short if short and short.isprintable() else repr(short)


def require_package(module: str, way_round: str) -> None:
    if find_spec(module) is None:
        raise InputError(f"This needs the package {module}, which is not installed. {way_round}")


def require_extra(extra: str, *modules: str) -> None:
    """offbeat is installed from its source, so the command names that and no package index."""
    if missing := [name for name in modules if find_spec(name) is None]:
        raise InputError(
            f"This needs {listing(missing)}, from the extra offbeat[{extra}]. "
            f"In offbeat's checkout, run: pip install '.[{extra}]'"
        )
