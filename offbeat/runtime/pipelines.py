"""Ray Data pipelines over lists of work items."""

import logging
import pickle
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from offbeat.errors import InputError, OffbeatError, TrainingError, WorkerLost
from offbeat.runtime.startup import stall_limit, start_ray

Item = TypeVar("Item")
Result = TypeVar("Result")
Block = dict[str, np.ndarray]

_PICKLED = "__pickled__"  # only ever holds objects that this job made itself
_SHORTEST_STALL_SECONDS = 20  # a cold worker needs several just to start

blocks_received = 0  # by this process: a sign of life for whoever waits on it


def map_items(
    function: Callable[[Item], Result], items: Sequence[Item], *, on_ray: bool
) -> Iterator[Result]:
    """`map`, as one Ray Data task an item or in this process. Results keep the items' order."""
    if not on_ray:
        return map(function, items)
    blocks = map_blocks(partial(_boxed_result, function), items)
    return (pickle.loads(block[_PICKLED][0]).value for block in blocks)


def map_blocks(function: Callable[[Item], Block], items: Sequence[Item]) -> Iterator[Block]:
    """Stream the columns that `function` makes of each item, in order. Empty blocks are skipped.

    The arrays are read-only views of Ray's object store.
    """
    global blocks_received
    if not items:
        return
    start_ray()
    import ray.data
    from ray import cloudpickle
    from ray.data.exceptions import ExecutionTimeoutError

    # Ray Data's log files keep everything; its console handler is the chatter.
    for handler in logging.getLogger("ray.data").handlers:
        if handler.name == "console":
            handler.setLevel(logging.CRITICAL)
    rows = [{"item": cloudpickle.dumps(item)} for item in items]
    dataset: Any = ray.data.from_items(rows, override_num_blocks=len(rows))
    dataset.context.enable_progress_bars = False
    dataset.context.execution_options.preserve_order = True
    dataset.context.execution_no_progress_timeout_s = max(stall_limit(), _SHORTEST_STALL_SECONDS)
    dataset.context.target_max_block_size = None  # an item's block is never cut in two
    dataset = dataset.map_batches(_run_task, fn_args=[function], batch_size=None)
    try:
        for block in dataset.iter_batches(batch_size=None, prefetch_batches=0):
            if _PICKLED in block and isinstance(
                error := pickle.loads(block[_PICKLED][0]), Exception
            ):
                raise error
            blocks_received += 1
            yield block
    except ray.exceptions.RayTaskError as error:
        raise TrainingError(f"A data task failed: {error}") from error
    except (ray.exceptions.RayError, ExecutionTimeoutError) as error:
        raise WorkerLost(f"A data reader died or is stuck ({type(error).__name__}).") from error


class _Box:
    def __init__(self, value: Any) -> None:
        self.value = value


def _boxed_result(function: Callable[[Any], Any], item: Any) -> Block:
    return _pickled(_Box(function(item)))


def _run_task(batch: Block, function: Callable[[Any], Block]) -> Iterator[Block]:
    for item in batch["item"]:
        try:
            block = function(pickle.loads(item))
        except (OffbeatError, FileNotFoundError) as error:
            # Sent back as a value, so that it reaches the user as written and not wrapped by Ray.
            block = _pickled(_explained(error))
        if len(next(iter(block.values()))):
            yield block


def _explained(error: Exception) -> Exception:
    """The driver saw every path before it made the task, so a missing one is this node's."""
    if not any(isinstance(each, FileNotFoundError) for each in (error, error.__context__)):
        return error
    import ray

    return InputError(
        f"The Ray worker on {ray.util.get_node_ip_address()} cannot see a path: {error} On a "
        "cluster, the data and OFFBEAT_CACHE must be on shared storage that every node sees."
    )


def _pickled(value: Any) -> Block:
    return {_PICKLED: np.array([pickle.dumps(value)], object)}
