"""Accuracy on fresh rows, after learning from a classification set that is logged as a bandit.

    python -m benchmarks.decisions.bandits [digits] [wine] [cancer] [--only NAME]...

Logistic regression is fitted on 20% of the rows. On another 50%, its label is logged with chance
0.8 + 0.2 / K and each other with 0.2 / K, and the true label pays 1. The other 30% are fresh.
"""

from functools import partial

import click
import numpy as np
import pyarrow as pa
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.decisions.arguments import only_option, seed_options
from benchmarks.decisions.contest import Case, Fresh, Peer, contest, grid, show_standings, standings
from benchmarks.support.processes import draw
from benchmarks.support.reporting import Target, benchmark_command, conclude

SETS = {
    "digits": datasets.load_digits,
    "wine": datasets.load_wine,
    "cancer": datasets.load_breast_cancer,
}
_FIRST_MODELS = {"reward": ["logistic", "forest"], "min_propensity": [1e-6, 0.5], "cv": 5}


def _econml(learner: str, **axes: object) -> Peer:
    return Peer("econml", [{"learner": learner}, *grid(learner=learner, **_FIRST_MODELS, **axes)])


PEERS = {
    "vw": Peer(
        "vw",
        grid(
            numbers=["standard", "range", "bins"],
            passes=[1, 10],
            pairs="-q sa",
            kind=[f"--cb_type {each}" for each in ("mtr", "mtr --clip_p 1", "dr", "ips")],
            rate=["-l 0.03", "-l 0.1", "-l 0.5", "-l 2"],
        ),
    ),
    "lightgbm": Peer(
        "lightgbm",
        grid(
            model=["shared", "one an action"],
            objective=["l2", "binary"],
            weighted=[False, True],
            extra_trees=[False, True],
            min_data_in_leaf=[2, 10],
            num_leaves=15,
            feature_fraction=0.5,
            learning_rate=0.05,
            num_iterations=200,
        ),
    ),
    "DRPolicyTree": _econml("DRPolicyTree", max_depth=[3, None], honest=False),
    "DRPolicyForest": _econml("DRPolicyForest", honest=[True, False], max_features="sqrt"),
    "DRLearner": _econml("DRLearner", final=["ridge", "kernel", "forest"]),
}


def make(name: str, seed: int) -> Case:
    x, y = SETS[name](return_X_y=True)
    split = partial(train_test_split, random_state=seed)
    rest, fresh = split(np.arange(len(y)), test_size=0.3, stratify=y)
    known, logged = split(rest, train_size=2 / 7, stratify=y[rest])
    logger = make_pipeline(StandardScaler(), LogisticRegression()).fit(x[known], y[known])
    classes = y.max() + 1
    chances = 0.2 / classes + 0.8 * np.eye(classes)[logger.predict(x[logged])]
    action = draw(chances, np.random.default_rng(seed))
    names = [f"x{n}" for n in range(x.shape[1])]
    log = dict(zip(names, x[logged].T, strict=True)) | {
        "action": action,
        "reward": 1.0 * (action == y[logged]),
        "propensity": chances[np.arange(len(action)), action],
    }
    test = Fresh(pa.table(list(x[fresh].T), names), lambda chosen: np.mean(chosen == y[fresh]))
    roles = {"obs": names, "action": "action", "reward": "reward"}
    return Case(pa.table(log), {name: test}, roles)


@benchmark_command(__doc__)
@click.argument("sets", nargs=-1, type=click.Choice(list(SETS)))
@only_option
@seed_options
def main(sets: tuple[str, ...], only: tuple[str, ...], seeds: int, first_seed: int) -> None:
    chosen = range(first_seed, first_seed + seeds)
    runs = [run for n in sets or SETS for run in contest(partial(make, n), PEERS, only, chosen)]
    show_standings(table := standings(runs))
    targets = [
        Target(f"{measure}, lead of {name} over {row['best']}", round(row["lead"], 9), low=0)
        for measure, rows in table.items()
        for name, row in rows.items()
        if "lead" in row and name != "tree"  # which is there to be read
    ]
    conclude("bandits", runs, targets)


if __name__ == "__main__":
    main()
