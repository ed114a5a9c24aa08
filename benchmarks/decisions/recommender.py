"""The share of the possible gain that a recommender takes on fresh rows.

    python -m benchmarks.decisions.recommender --jobs FOLDER [--only NAME]...

FOLDER/recs.py logs 30,000 choices among 8 of 60 items, and knows each item's expected revenue.
The share is (value - logged) / (best - logged). It is taken on 3,000 rows that offer those items
and 20 new ones, and on 3,000 that offer only the new ones.
"""

from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np
import pyarrow as pa

from benchmarks.decisions.arguments import jobs_option, load, only_option, seed_options
from benchmarks.decisions.contest import Case, Fresh, Peer, contest, grid, show_standings, standings
from benchmarks.support.reporting import Target, benchmark_command, conclude

SHARES = {"old and new items": 0.9, "new items": 0.85}
OBS = ["age", "income", "taste"]
ROLES = {"obs": OBS, "candidates": "candidates", "action": "item_id", "reward": "revenue"}
_VW = {"passes": 5, "rate": ["-l 0.01", "-l 0.05", "-l 0.5"]}
PEERS = {
    "vw": Peer(
        "vw",
        grid(
            numbers=["standard", "bins"],
            pairs=["-q sa", "-q sa -q aa --cubic saa"],
            kind="--cb_type mtr --clip_p 1",
            **_VW,
        )
        + grid(
            numbers="standard",
            pairs="-q sa -q aa --cubic saa",
            kind=["--cb_type mtr", "--cb_type dr", "--cb_type ips"],
            **_VW,
        ),
    ),
    "lightgbm": Peer(
        "lightgbm",
        grid(
            model="shared",
            objective=["l2", "poisson"],
            extra_trees=[False, True],
            num_leaves=[6, 20],
            num_iterations=[150, 500],
            min_data_in_leaf=100,
            learning_rate=0.05,
        ),
    ),
}


def fresh(recs: ModuleType, catalogue: int, seed: list[int], first_id: int = 0) -> Fresh:
    table, truth = recs.make(3_000, catalogue, seed)
    offers = table["candidates"].to_pylist()
    items = np.array([[int(each["item_id"].removeprefix("sku")) for each in row] for row in offers])
    values = recs.value(table["user_id"].to_numpy(), items)
    for offer, numbers in zip(offers, items, strict=True):
        for item, number in zip(offer, numbers, strict=True):
            item["item_id"] = f"sku{first_id + number}"

    def share(chosen: np.ndarray) -> float:
        value = values[np.arange(len(values)), chosen].mean()
        return (value - truth["logged"]) / (truth["best"] - truth["logged"])

    return Fresh(table.select(OBS).append_column("candidates", pa.array(offers)), share)


def make(script: Path, seed: int) -> Case:
    recs, later = load(script), load(script)
    for name in ("PRICE", "QUALITY", "GENRE"):  # a shop that has only the new items
        setattr(later, name, getattr(recs, name)[recs.OLD :])
    tests = [
        fresh(recs, recs.ALL, [seed, 1]),
        fresh(later, recs.ALL - recs.OLD, [seed, 2], first_id=recs.OLD),
    ]
    log, _ = recs.make(30_000, recs.OLD, [seed, 0])
    return Case(log, dict(zip(SHARES, tests, strict=True)), ROLES, ("--on-missing", "fill"))


@benchmark_command(__doc__)
@jobs_option
@only_option
@seed_options
def main(jobs: Path, only: tuple[str, ...], seeds: int, first_seed: int) -> None:
    chosen = range(first_seed, first_seed + seeds)
    runs = contest(partial(make, jobs / "recs.py"), PEERS, only, chosen)
    show_standings(table := standings(runs))
    targets = []
    for measure, rows in table.items():
        for name, row in rows.items():
            if row["is_peer"] or name == "tree":  # which is there to be read
                continue
            targets.append(Target(f"{measure}, share of {name}", row["score"], low=SHARES[measure]))
            if "vw" in rows:
                lead = row["score"] - rows["vw"]["score"]
                targets.append(Target(f"{measure}, lead of {name} over vw", lead, low=0))
    conclude("recommender", runs, targets)


if __name__ == "__main__":
    main()
