"""A function over a list of work items: as Ray Data tasks, or one by one in this process."""

import io
import logging
import pickle
import time
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, nullcontext
from functools import partial
from typing import Any, TypeVar

import cloudpickle
import numpy as np

from offbeat.core.frozen import FrozenModule, one_torch_thread
from offbeat.errors import InputError, OffbeatError, TrainingError, WorkerLost
from offbeat.runtime.boxes import boxed, unboxed
from offbeat.runtime.failures import explained
from offbeat.runtime.pacing import Pace
from offbeat.runtime.startup import close_before_stopping, stall_limit, start_ray

Item = TypeVar("Item")
Result = TypeVar("Result")
Columns = dict[str, np.ndarray]
Block = Columns  # its released name

_AS_MADE = {
    "batch_size": None,
    "batch_format": "pyarrow",
}  # Ray would look at each byte of an array
_SHORTEST_STALL_SECONDS = 20  # a cold worker needs several just to start

blocks_received = 0  # by this process: a sign of life for whoever waits on it


def map_items(
    function: Callable[[Item], Result], items: Sequence[Item], *, on_ray: bool
) -> Iterator[Result]:
    """`map`, as one Ray Data task an item or in this process. Results keep the items' order."""
    if not on_ray:
        return map(partial(_attempt, _Copies(function)), items)
    return (_noted(_opened(box.copy())) for box in _ray_blocks(function, items, None))


def stream_items(
    function: Callable[[Item], Result], items: Sequence[Item], *, on_ray: bool, ahead: int = 1 << 30
) -> Generator[Result, None, None]:
    """As `map_items`, for large results that may be taken slowly.

    From Ray, their arrays are read-only views of its object store, and no more than `ahead` of
    them are made before they are asked for.
    """
    if on_ray:
        results = (_opened(box) for box in _ray_blocks(function, items, ahead))
    else:
        results = (each for each in map_items(function, items, on_ray=False))
    with closing(results):
        yield from map(_noted, results)


def _noted(result: Result) -> Result:
    global blocks_received
    blocks_received += 1
    return result


def map_blocks(
    function: Callable[[Item], Columns], items: Sequence[Item], *, on_ray: bool = True
) -> Iterator[Columns]:
    """Stream the columns that `function` makes of each item, in order. Empty blocks are skipped."""
    blocks = stream_items(function, items, on_ray=on_ray)
    return (block for block in blocks if len(next(iter(block.values()))))


def _ray_blocks(
    function: Callable[[Item], Any], items: Sequence[Item], ahead: int | None
) -> Iterator[np.ndarray]:
    """If an execution was ended while it waited for its consumer, another does what is left."""
    done, patience = 0, max(stall_limit(), _SHORTEST_STALL_SECONDS)
    while done < len(items):
        start_ray()
        import ray
        from ray.data.exceptions import ExecutionTimeoutError

        asked_at = time.monotonic()
        try:
            dataset, pace = _dataset(function, items[done:], patience, ahead)
            blocks = iter(dataset.iter_batches(**_AS_MADE, prefetch_batches=0))
            close_before_stopping(blocks)
            with closing(blocks):
                for block in blocks:
                    done += 1
                    if pace:
                        pace.take()
                    yield block["box"].chunk(0).to_numpy()
                    asked_at = time.monotonic()
        except ExecutionTimeoutError as error:
            # Ray also counts the time in which nobody asked for a block.
            if time.monotonic() - asked_at >= patience:
                raise WorkerLost(
                    f"A data reader is stuck: no progress for {patience:g} s."
                ) from error
        except ray.exceptions.RayError as error:
            raise explained(error, "A data task") from error


def _dataset(
    function: Callable[[Item], Any], items: Sequence[Item], patience: float, ahead: int | None
) -> tuple[Any, Pace | None]:
    import ray.data

    # Ray Data's log files keep everything; its console handler is the chatter.
    for handler in logging.getLogger("ray.data").handlers:
        if handler.name == "console":
            handler.setLevel(logging.CRITICAL)
    rows = [{"item": ray.cloudpickle.dumps(item)} for item in items]
    dataset: Any = ray.data.from_items(rows, override_num_blocks=len(rows))
    context, options = dataset.context, dataset.context.execution_options
    context.enable_progress_bars, options.preserve_order = False, True
    context.execution_no_progress_timeout_s = patience
    context.target_max_block_size = None  # an item's block is never cut in two
    pace = None
    if ahead is not None:  # two a core keep all of them busy
        pace = Pace(context, min(ahead, max(2 * int(ray.cluster_resources().get("CPU", 0)), 2)))
    return dataset.map_batches(_run_task, fn_args=[function], **_AS_MADE), pace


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


def _run_task(batch: Any, function: Callable[[Any], Any]) -> Any:
    import pyarrow as pa

    [item] = batch["item"].to_pylist()
    try:
        box = boxed((_attempt(function, pickle.loads(item)), None))
    except (OffbeatError, OSError) as error:
        # Sent back as a value, so that it reaches the user as written and not wrapped by Ray.
        box = boxed((None, _of_this_node(error)))
    return pa.table({"box": box})


def _opened(box: np.ndarray) -> Any:
    result, error = unboxed(box)
    if error:
        raise error
    return result


def _of_this_node(error: Exception) -> Exception:
    """The driver saw every path before it made the task, so a missing one is this node's."""
    if not any(isinstance(each, FileNotFoundError) for each in (error, error.__context__)):
        return error
    import ray

    return InputError(
        f"The Ray worker on {ray.util.get_node_ip_address()} cannot see a path: {error} On a "
        "cluster, the data and OFFBEAT_CACHE must be on shared storage that every node sees."
    )
