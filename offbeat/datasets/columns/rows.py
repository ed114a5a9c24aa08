"""The uniform table that every log is turned into before its episodes are put together.

Columns: `obs`, `action`, `reward` and `flags`; where the log has them, `next_obs`, `episode_id`
with its hash `key`, `order`, `log_propensity`, `weight`, and `pixels` and `mask` with their `next_`
forms; and later `row`, the row's number in the whole log.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from offbeat.datasets.readers.tensors import to_arrow as to_arrow

# Bits of the `flags` column.
TERMINATED, TRUNCATED, DONE, START, NO_ACTION, NO_NEXT_OBS, BAD = (1 << bit for bit in range(7))
UNPLACED = 1 << 7  # a bad row that was sorted last for want of a step or time
ENDED = TERMINATED | TRUNCATED | DONE


@dataclass(frozen=True, order=True)
class Fault:
    """Something wrong with one cell."""

    row: int
    column: str
    cause: str


def has(flags: np.ndarray, bits: int) -> np.ndarray:
    return (flags & bits) != 0


def with_flag(table: pa.Table, bit: int, where: np.ndarray) -> pa.Table:
    flags = to_numpy(table["flags"]) | where * np.uint8(bit)
    return table.set_column(table.column_names.index("flags"), "flags", pa.array(flags))


def episode_starts(flags: np.ndarray, keys: np.ndarray | None = None) -> np.ndarray:
    """Which of these ordered rows begin an episode. Each answer rests on the two rows before it."""
    ended, state_only = has(flags, ENDED), has(flags, NO_ACTION)
    placed = ~has(flags, UNPLACED)
    starts = has(flags, START) & placed
    if keys is not None:
        starts[1:] |= keys[1:] != keys[:-1]
    # A state-only row after a flagged step is that episode's final observation.
    trailing = np.zeros(len(flags), bool)
    trailing[1:] = state_only[1:] & ~starts[1:] & ended[:-1] & ~state_only[:-1]
    starts[1:] |= (ended | trailing)[:-1] & ~trailing[1:] & placed[1:]
    starts[:1] = True
    return starts


def misplaced_gaps(flags: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Rows that lack an action or a next observation although their episode goes on."""
    goes_on = np.append(~starts[1:], False)
    acts_again = goes_on & ~np.append(has(flags[1:], NO_ACTION), False)
    return (has(flags, NO_ACTION) & goes_on) | (has(flags, NO_NEXT_OBS) & acts_again)


def hashed(values: np.ndarray) -> np.ndarray:
    """Well-mixed 64-bit keys, the same in every process."""
    from pandas.util import hash_array

    return hash_array(values, categorize=False)


def to_numpy(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """The inverse of `to_arrow`; read-only where no copy is needed."""
    array = column
    if isinstance(column, pa.ChunkedArray):
        array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(array, pa.FixedSizeListArray):
        return to_numpy(array.flatten()).reshape(len(array), array.type.list_size)
    return array.to_numpy(zero_copy_only=False)
