"""Small logs with candidates, and what they prepare to."""

import numpy as np
import pyarrow as pa

from offbeat import OfflineData
from offbeat.core.offers import KEY_SIZE, chosen
from offbeat.datasets.streaming.blocks import blocks_of

GENRES = ("tools", "books", "games")


def item(number):
    return {"item": f"sku{number}", "price": number + 0.5, "genre": GENRES[number % 3]}


def offer_rows(count=40, seed=0, most=5, catalogue=12):
    """The observation numbers the row, and the reward is the chosen item's price."""
    rng, rows = np.random.default_rng(seed), []
    for row in range(count):
        numbers = rng.permutation(catalogue)[: rng.integers(1, most + 1)].tolist()
        taken = item(int(rng.choice(numbers)))
        offers = list(map(item, numbers))
        rows.append(
            {
                "obs": float(row),
                "candidates": offers,
                "item": taken["item"],
                "reward": taken["price"],
            }
        )
    return rows


def with_ids_only(rows):
    return [row | {"candidates": [each["item"] for each in row["candidates"]]} for row in rows]


def with_positions(rows, first=0):
    def placed(row):
        ids = [each["item"] for each in row["candidates"]]
        offers = [{"price": each["price"], "genre": each["genre"]} for each in row["candidates"]]
        return row | {"candidates": offers, "item": ids.index(row["item"]) + first}

    return list(map(placed, rows))


def opened(source, **options):
    if isinstance(source, list) and isinstance(source[0], dict):
        source = pa.Table.from_pylist(source)
    columns = {"action": "item", "candidates": "candidates"} | options.pop("columns", {})
    return OfflineData(source, **{"one_step": True, "columns": columns} | options)


def columns_of(data):
    """Those of every transition, in the order of the observations."""
    blocks = [block.load() for block in blocks_of(data.members, data.spec, False)]
    found = {
        name: np.concatenate([each[name][each.keep] for each in blocks])
        for name in blocks[0].columns
    }
    order = np.argsort(found["obs"][:, 0], kind="stable")
    return {name: values[order] for name, values in found.items()}


def in_words(matrix, space):
    words = space.features.vocabularies
    return [
        tuple(words[at][int(value)] if at in words else value for at, value in enumerate(each))
        for each in matrix[:, :-KEY_SIZE].tolist()
    ]


def assert_holds(data, rows):
    """Each row's prices and genres, and those of its choice, are the ones of `offer_rows`."""
    columns, space = columns_of(data), data.spec.actions
    taken = in_words(chosen(columns["candidates"], columns["action"]), space)
    for row, matrix, choice in zip(rows, columns["candidates"], taken, strict=True):
        offered = {each["item"]: (each["price"], each["genre"]) for each in row["candidates"]}
        assert sorted(in_words(matrix, space)) == sorted(offered.values())
        assert choice == offered[row["item"]]
