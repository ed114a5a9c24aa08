"""Candidates as an Arrow column: a list a row, with a fixed-size list of float32 a candidate."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offbeat.core.offers import Offers
from offbeat.datasets.columns.rows import to_arrow, to_numpy

COLUMN = "candidates"


def offers_to_arrow(offers: Offers) -> pa.Array:
    edges = pa.array(np.append(0, offers.counts.cumsum()), pa.int32())
    flat = to_arrow(offers.values.ravel())
    return pa.ListArray.from_arrays(
        edges, pa.FixedSizeListArray.from_arrays(flat, offers.values.shape[1])
    )


def counts_of(table: pa.Table) -> np.ndarray:
    return to_numpy(pc.list_value_length(table[COLUMN])).astype(np.int64)


def offers_of(table: pa.Table) -> Offers:
    return Offers(to_numpy(pc.list_flatten(table[COLUMN])), counts_of(table))


def with_placeholders(offers: Offers) -> Offers:
    """A row that lists nothing gets one candidate of zeros, so that a maximum over it is finite."""
    if not len(places := offers.firsts[offers.counts == 0]):
        return offers
    values, ids = np.insert(offers.values, places, 0, axis=0), offers.ids
    if ids is not None:
        ids = np.insert(ids, places, "" if ids.dtype.kind == "O" else 0)
    return Offers(values, offers.counts.clip(1), ids)
