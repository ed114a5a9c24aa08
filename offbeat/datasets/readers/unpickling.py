"""Rebuilding the arrays and plain containers in a pickle, without running anything in it.

A pickle can call whatever it names. Here each name that NumPy and the plain containers use is
answered by a stand-in that checks its arguments, and every other name is refused. The unpickler is
the one written in Python, because only its instructions can be counted and replaced.
"""

import math
import pickle
import re
from collections.abc import Callable, Mapping
from typing import IO, Any

import numpy as np

from offbeat.datasets import limits
from offbeat.errors import printable

PICKLE_BYTES = 2 << 30  # a pickle has to be held whole
INSTRUCTIONS = 50_000_000  # a step stored as a dict of its own takes about 50
_DEPTH = 3 * limits.NESTING
_SHARING = 32  # how often the same values may be used; stacked frames use them several times
_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})
_ADVICE = {
    "stable_baselines3": "Load the buffer there, and save its observations, next_observations, "
    "actions, rewards, dones, timeouts, pos and full with numpy.savez",
    "tianshou": "Save the buffer with save_hdf5",
    "pandas": "Save the frame with to_parquet",
    "tensordict": "Save the result of its to_dict()",
}


class Budget:
    """What is left for one file, however many pickles it holds."""

    def __init__(self, instructions: int | None = None) -> None:
        self.instructions, self.built = instructions or INSTRUCTIONS, 0
        self.read = 0

    def spend(self, read: int = 0, built: int = 0) -> None:
        self.read, self.built = self.read + read, self.built + built
        if self.read > PICKLE_BYTES:
            raise ValueError(
                f"it holds over {PICKLE_BYTES >> 30} GiB, the limit for what must be loaded whole. "
                "Save it as several files, or as NPZ or HDF5"
            )
        if self.built > 3 * self.read + limits.EXPANSION_FREE_BYTES:
            raise ValueError("it builds far more than it holds")


class _Instructions(dict[int, Callable[[Any], None]]):
    def __missing__(self, code: int) -> Callable[[Any], None]:
        raise ValueError(f"it has the instruction {code}, which is unknown or not allowed")


class Unpickler(pickle._Unpickler):
    """`names` are further stand-ins. Anything that is refused raises `ValueError`."""

    stack: list[Any]
    read: Callable[[int], bytes]

    def __init__(
        self, stream: IO[bytes], budget: Budget, names: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(_Counted(stream, budget), encoding="latin1")
        self._budget = budget
        self._names = {**_NAMES, "_codecs.encode": self._encoded, **(names or {})}
        self.dispatch = self  # type: ignore[misc, assignment]

    def __getitem__(self, code: int) -> Callable[[Any], None]:
        self._budget.instructions -= 1
        if self._budget.instructions < 0:
            raise ValueError(
                "it holds too many separate objects. Save one array for each column instead"
            )
        return _DISPATCH[code]

    def checked(self) -> Any:
        return self.check(self.load())

    def check(self, value: Any) -> Any:
        """What was loaded, if reading it out takes no more than its size suggests."""
        most = _SHARING * self._budget.read + limits.EXPANSION_FREE_BYTES
        if _expanded_bytes(value, {}, 0) > most:
            raise ValueError(f"it uses the same values more than {_SHARING} times over")
        return value

    def find_class(self, module: str, name: str) -> Any:
        known = f"{module}.{name}".replace("numpy._core.", "numpy.core.")
        known = known.replace("__builtin__.", "builtins.")
        if known not in self._names:
            advice = _ADVICE.get(module.partition(".")[0], "Save only arrays, dicts and lists")
            raise ValueError(
                f"it names {printable(f'{module}.{name}')}, which is not allowed. {advice}"
            )
        return self._names[known]

    def _encoded(self, text: str, codec: str) -> bytes:
        self._budget.spend(built=len(text))
        return str.encode(text, "latin1")

    def _build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, _Dtype):
            target.complete(*state)
        elif type(target) is np.ndarray and target.shape == (0,) and target.base is None:
            shape, dtype, fortran, data = state[-4:]
            data = self._encoded(data, "latin1") if isinstance(data, str) else data  # Python 2
            _check_array(data, dtype, shape)
            self._budget.spend(built=math.prod(shape) * dtype.value.itemsize)
            data = bytes(data) if isinstance(data, bytearray) else data
            checked: Any = (1, shape, dtype.value, bool(fortran), data)
            target.__setstate__(checked)
        elif not isinstance(target, dict):  # an OrderedDict's attributes hold no steps
            raise ValueError("it sets the state of something other than an array")

    def _set_items(self, items: list[Any]) -> None:
        # Hashing deeply nested tuples overflows the stack, or takes for ever.
        for key in items[::2]:
            parts = key if type(key) is tuple else (key,)
            if not all(type(part) in _SCALARS or isinstance(part, np.generic) for part in parts):
                raise ValueError("a dict has a key that is neither text nor a number")
        dict.update(self.stack[-1], zip(items[::2], items[1::2], strict=True))

    def _marked(self) -> list[Any]:
        return self.pop_mark()  # type: ignore[attr-defined]

    def _dict(self) -> None:
        items = self._marked()
        self.stack.append({})
        self._set_items(items)

    def _frozen_set(self) -> None:
        items = self._marked()
        self.stack.append(items)

    def _byte_array(self) -> None:
        self.stack.append(self.read(int.from_bytes(self.read(8), "little")))


class _Counted:
    def __init__(self, stream: IO[bytes], budget: Budget) -> None:
        self._stream, self._budget = stream, budget

    def read(self, size: int) -> bytes:
        self._budget.spend(read=size)
        if len(data := self._stream.read(size)) < size:
            raise ValueError("the pickle is cut short")
        return data

    def readline(self) -> bytes:
        line = self._stream.readline(PICKLE_BYTES)
        self._budget.spend(read=len(line))
        return line


_REFUSED = (pickle.EXT1, pickle.EXT2, pickle.EXT4, pickle.NEWOBJ, pickle.NEWOBJ_EX)
_REPLACED: dict[bytes, Callable[[Any], None]] = {
    pickle.BUILD: Unpickler._build,
    pickle.DICT: Unpickler._dict,
    pickle.SETITEM: lambda self: self._set_items([self.stack.pop(-2), self.stack.pop()]),
    pickle.SETITEMS: lambda self: self._set_items(self._marked()),
    pickle.BYTEARRAY8: Unpickler._byte_array,
    # A set becomes a list, so that nothing is hashed.
    pickle.EMPTY_SET: lambda self: self.stack.append([]),
    pickle.ADDITEMS: pickle._Unpickler.dispatch[pickle.APPENDS[0]],
    pickle.FROZENSET: Unpickler._frozen_set,
}
_DISPATCH = _Instructions(
    {code: run for code, run in pickle._Unpickler.dispatch.items() if bytes([code]) not in _REFUSED}
    | {code[0]: run for code, run in _REPLACED.items()}
)


def _expanded_bytes(value: Any, known: dict[int, int], depth: int) -> int:
    """The size that `value` would have if nothing in it were shared."""
    if isinstance(value, str | bytes):
        return 8 + len(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return 8 + max(value.nbytes, math.prod(filter(None, value.shape)))
    if not isinstance(value, dict | list | tuple | np.ndarray):
        return 8 + math.prod(getattr(value, "shape", ()))
    if id(value) not in known:
        if depth > _DEPTH:
            raise ValueError(f"its containers are nested more than {_DEPTH} deep")
        items: Any = value.flat if isinstance(value, np.ndarray) else value
        items = value.values() if isinstance(value, dict) else items
        known[id(value)] = 8 + sum(
            8 if type(item) is float else _expanded_bytes(item, known, depth + 1) for item in items
        )
    return known[id(value)]


class _Dtype:
    """NumPy's own way of restoring a type trusts the pickle about sizes and pointers."""

    def __init__(self, code: object, *_flags: object) -> None:
        if not isinstance(code, str) or not re.fullmatch(
            r"b1|[iu][1248]|f[248]|O[48]?|[Mm]8|[SUV]\d{1,7}", code
        ):
            raise ValueError("it holds an array of something other than numbers, text or times")
        self.value = np.dtype("O" if code[0] == "O" else code)

    def complete(
        self, _version: int, order: str, cell: Any, names: Any, fields: Any, *rest: Any
    ) -> None:
        if cell:
            value = np.dtype((cell[0].value, cell[1]))
        elif names:
            if not all(type(name) is str for name in names):
                raise ValueError("a structured array's description is damaged")
            formats, offsets = ([fields[name][at] for name in names] for at in (0, 1))
            kinds = [kind.value for kind in formats]
            if sum(kind.itemsize or math.inf for kind in kinds) > self.value.itemsize:
                raise ValueError("a structured array has fields that are empty or overlap")
            layout: Any = {"names": names, "formats": kinds, "offsets": offsets}
            value = np.dtype(layout | {"itemsize": self.value.itemsize})
        elif self.value.kind in "Mm":
            unit, count = rest[-1][1][:2]
            unit = unit.decode() if isinstance(unit, bytes) else unit
            value = np.dtype(f"{self.value.kind}8[{count:d}{unit:.8s}]")
        else:
            value = self.value
        if not (cell or names):
            value = value.newbyteorder(">" if order == ">" else "<")
        if value.hasobject and value.kind != "O":
            raise ValueError("it holds a structured array with objects in its fields")
        self.value = value


def _check_array(data: object, dtype: object, shape: object) -> None:
    if not (
        isinstance(dtype, _Dtype)
        and dtype.value.itemsize
        and not dtype.value.shape
        and isinstance(data, list if dtype.value.hasobject else bytes | bytearray | memoryview)
        and isinstance(shape, tuple)
        and len(shape) <= _DEPTH
        and all(isinstance(side, int) and 0 <= side < 1 << 63 for side in shape)
    ):
        raise ValueError("an array's description is damaged")
    size = len(data)
    if math.prod(shape) * (1 if dtype.value.hasobject else dtype.value.itemsize) != size:
        raise ValueError(f"shape {shape} does not match its {size} bytes")


def _from_buffer(data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> np.ndarray:
    data = data.encode("latin1") if isinstance(data, str) and not shape else data
    _check_array(data, dtype, shape)
    flat = np.frombuffer(data, dtype.value)
    if order == "K":  # contiguous, but with its axes permuted
        return flat.reshape(shape).transpose(axes)
    return flat.reshape(shape, order=order)


def _scalar(dtype: Any, data: Any) -> Any:
    if dtype.value.itemsize > 1 << 16:  # each use would copy it
        raise ValueError("it holds a NumPy scalar that is too large")
    return _from_buffer(data, dtype, (), "C")[()] if dtype.value.itemsize else ""


def _as_list(items: Any = (), _most: object = None) -> list[Any]:
    return items if type(items) is list else []


_NAMES: dict[str, Any] = {
    "numpy.dtype": lambda *arguments: _Dtype(*arguments),
    "numpy.ndarray": None,  # only ever an argument, as these two are of a defaultdict
    "builtins.list": None,
    "builtins.dict": None,
    "numpy.core.multiarray._reconstruct": lambda *_: np.empty(0),
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "builtins.bytes": lambda: b"",
    "builtins.set": _as_list,
    "builtins.frozenset": _as_list,
    "collections.deque": _as_list,
    "collections.OrderedDict": dict,
    "collections.defaultdict": lambda _factory=None: {},
}
