"""A function over a list of work items: as Ray Data tasks, or one by one in this process."""

import io
import logging
import pickle
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import cloudpickle
import numpy as np

from offbeat.core.frozen import FrozenModule, one_torch_thread
from offbeat.errors import InputError, OffbeatError, TrainingError, WorkerLost
from offbeat.runtime.startup import stall_limit, start_ray

Item = TypeVar("Item")
Result = TypeVar("Result")
Columns = dict[str, np.ndarray]
Block = Columns  # its released name

_RESULT, _FAILED = "__result__", "__failed__"  # only ever hold pickles that this job made itself
_SHORTEST_STALL_SECONDS = 20  # a cold worker needs several just to start

blocks_received = 0  # by this process: a sign of life for whoever waits on it


def map_items(
    function: Callable[[Item], Result], items: Sequence[Item], *, on_ray: bool
) -> Iterator[Result]:
    """`map`, as one Ray Data task an item or in this process. Results keep the items' order."""
    if not on_ray:
        return map(partial(_attempt, _Copies(function)), items)
    blocks = map_blocks(partial(_boxed_result, function), items)
    return (pickle.loads(block[_RESULT][0]) for block in blocks)


def map_blocks(
    function: Callable[[Item], Columns], items: Sequence[Item], *, on_ray: bool = True
) -> Iterator[Columns]:
    """Stream the columns that `function` makes of each item, in order. Empty blocks are skipped.

    From Ray, the arrays are read-only views of its object store.
    """
    global blocks_received
    tasks = _ray_blocks if on_ray and items else partial(map_items, on_ray=False)
    for block in filter(_has_rows, tasks(function, items)):
        blocks_received += 1
        yield block


def _ray_blocks(function: Callable[[Item], Columns], items: Sequence[Item]) -> Iterator[Columns]:
    start_ray()
    import ray.data
    from ray.data.exceptions import ExecutionTimeoutError

    # Ray Data's log files keep everything; its console handler is the chatter.
    for handler in logging.getLogger("ray.data").handlers:
        if handler.name == "console":
            handler.setLevel(logging.CRITICAL)
    rows = [{"item": ray.cloudpickle.dumps(item)} for item in items]
    dataset: Any = ray.data.from_items(rows, override_num_blocks=len(rows))
    dataset.context.enable_progress_bars = False
    dataset.context.execution_options.preserve_order = True
    dataset.context.execution_no_progress_timeout_s = max(stall_limit(), _SHORTEST_STALL_SECONDS)
    dataset.context.target_max_block_size = None  # an item's block is never cut in two
    dataset = dataset.map_batches(_run_task, fn_args=[function], batch_size=None)
    try:
        for block in dataset.iter_batches(batch_size=None, prefetch_batches=0):
            if _FAILED in block:
                raise pickle.loads(block[_FAILED][0])
            yield block
    except ray.exceptions.RayTaskError as error:
        raise TrainingError(f"A data task failed: {error}") from error
    except (ray.exceptions.RayError, ExecutionTimeoutError) as error:
        raise WorkerLost(f"A data reader died or is stuck ({type(error).__name__}).") from error


class _Copies(cloudpickle.Pickler):
    """Calls a fresh copy of a function each time, as Ray's tasks do.

    So whatever state a user's transform changes, it reaches neither the caller nor the next block.
    """

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._file = io.BytesIO()
        self._shared: dict[int, Any] = {}
        super().__init__(self._file)
        self.dump(function)

    def persistent_id(self, thing: Any) -> int | None:
        """What is shared. Loading a copy of a class here would overwrite the class's methods,
        and building a frozen module again would seed torch under another thread's feet.
        """
        if not isinstance(thing, type | FrozenModule):
            return None
        self._shared[id(thing)] = thing
        return id(thing)

    def __call__(self, item: Any) -> Any:
        loader: Any = pickle.Unpickler(io.BytesIO(self._file.getvalue()))
        loader.persistent_load = self._shared.get
        uses_torch = any(isinstance(each, FrozenModule) for each in self._shared.values())
        with one_torch_thread() if uses_torch else nullcontext():
            return loader.load()(item)


def _attempt(function: Callable[[Item], Result], item: Item) -> Result:
    try:
        return function(item)
    except (OffbeatError, OSError):
        raise
    except Exception as error:
        raise TrainingError(f"A data task failed: {traceback.format_exc().rstrip()}") from error


def _boxed_result(function: Callable[[Any], Any], item: Any) -> Columns:
    return _pickled(_RESULT, function(item))


def _run_task(batch: Columns, function: Callable[[Any], Columns]) -> Iterator[Columns]:
    for item in batch["item"]:
        try:
            block = _attempt(function, pickle.loads(item))
        except (OffbeatError, OSError) as error:
            # Sent back as a value, so that it reaches the user as written and not wrapped by Ray.
            block = _pickled(_FAILED, _explained(error))
        if _has_rows(block):
            yield block


def _has_rows(block: Columns) -> bool:
    return len(next(iter(block.values()))) > 0


def _explained(error: Exception) -> Exception:
    """The driver saw every path before it made the task, so a missing one is this node's."""
    if not any(isinstance(each, FileNotFoundError) for each in (error, error.__context__)):
        return error
    import ray

    return InputError(
        f"The Ray worker on {ray.util.get_node_ip_address()} cannot see a path: {error} On a "
        "cluster, the data and OFFBEAT_CACHE must be on shared storage that every node sees."
    )


def _pickled(name: str, value: Any) -> Columns:
    return {name: np.array([pickle.dumps(value)], object)}
