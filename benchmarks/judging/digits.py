"""The error of offbeat's estimate on handwritten digits as a bandit, against plain estimators.

    python -m benchmarks.judging.digits [--seeds N] [--jobs N]

Classifiers are fitted on 30% of the rows. On the others, logistic regression's label is logged
with chance 0.82 and each other with 0.02, and the true label pays 1. The policies that are judged
are a better classifier and a worse one, and the truth is their accuracy on the logged rows.

The peers are doubly robust, with one reward model over the pixels and the one-hot action. It is
logistic regression without cross-fitting, as obp has by default, or LightGBM in 5 folds.
"""

import os

import click
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from lightgbm import LGBMClassifier
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold, train_test_split
from sklearn.naive_bayes import GaussianNB
from sklearn.svm import SVC

from benchmarks.support.jobs import scratch
from benchmarks.support.processes import draw
from benchmarks.support.reporting import Result, Target, benchmark_command, conclude, show
from benchmarks.support.trials import LOG, judged, workers

POLICIES = {"support vectors": SVC, "naive Bayes": GaussianNB}
PEERS = ("logistic", "lightgbm")
ONE_HOT = np.eye(10)


def doubly_robust(
    peer: str,
    x: np.ndarray,
    action: np.ndarray,
    reward: np.ndarray,
    propensity: np.ndarray,
    chosen: np.ndarray,
) -> float:
    logged, wanted = (np.hstack([x, ONE_HOT[each]]) for each in (action, chosen))
    model, folds = LogisticRegression(max_iter=1_000), [(slice(None), slice(None))]
    if peer == "lightgbm":
        model, folds = LGBMClassifier(n_jobs=1, verbose=-1), KFold(5).split(x)
    expected = np.zeros(len(x))
    for fitted, scored in folds:
        model.fit(logged[fitted], reward[fitted])
        expected[scored] = model.predict_proba(wanted[scored])[:, 1]
    return float(np.mean(expected + (action == chosen) / propensity * (reward - expected)))


def trial(name: str, seed: int) -> Result:
    pixels, labels = load_digits(return_X_y=True)
    known, x, known_labels, y = train_test_split(
        pixels / 16, labels, train_size=0.3, random_state=seed
    )
    logger = LogisticRegression(max_iter=1_000).fit(known, known_labels)
    chances = 0.02 + 0.8 * ONE_HOT[logger.predict(x)]
    action = draw(chances, np.random.default_rng(seed))
    reward, propensity = 1.0 * (action == y), chances[np.arange(len(x)), action]
    classifier = POLICIES[name]().fit(known, known_labels)
    chosen, names = classifier.predict(x), [f"obs_{n}" for n in range(x.shape[1])]

    def classify(columns: dict[str, np.ndarray]) -> np.ndarray:
        return classifier.predict(np.column_stack([columns[each] for each in names]))

    log = dict(zip(names, x.T, strict=True))
    log |= {"action": action, "reward": reward, "propensity": propensity}
    with scratch() as folder:
        pq.write_table(pa.table(log), folder / LOG)
        outcome = judged(classify, folder / LOG, one_step=True)
    values = {peer: doubly_robust(peer, x, action, reward, propensity, chosen) for peer in PEERS}
    values["offbeat"] = (outcome.get("value") or {}).get("value")
    truth = float(np.mean(chosen == y))
    return {"case": name, "seed": seed, "truth": truth, "values": values} | outcome


def summarise(name: str, runs: list[Result]) -> Result:
    """Every error is over the same logs: those on which offbeat gives a value."""
    valued = [run for run in runs if run["values"]["offbeat"] is not None]
    row = {"case": name, "truth": np.mean([run["truth"] for run in runs])}
    for estimator in ("offbeat", *PEERS):
        squares = [(run["values"][estimator] - run["truth"]) ** 2 for run in valued]
        row[estimator] = float(np.sqrt(np.mean(squares or np.nan)))
    return row | {"withheld": len(runs) - len(valued)}


@benchmark_command(__doc__)
@click.option("--seeds", default=20)
@click.option("--first-seed", default=0)
@click.option("--jobs", default=os.cpu_count(), help="Trials at once.")
def main(seeds: int, first_seed: int, jobs: int) -> None:
    cases = [(name, first_seed + n) for n in range(seeds) for name in POLICIES]
    with workers(jobs) as pool:
        runs = list(pool.map(trial, *zip(*cases, strict=True)))
    rows = [summarise(name, [run for run in runs if run["case"] == name]) for name in POLICIES]
    columns = {"case": ("Policy", ""), "truth": ("Accuracy", ".3f"), "withheld": ("No value", "")}
    show(rows, columns | {each: (f"RMSE, {each}", ".4f") for each in ("offbeat", *PEERS)})
    targets = [Target("logs with no value", sum(row["withheld"] for row in rows), high=0)]
    targets += [
        Target(f"error for {row['case']}, against {peer}", row["offbeat"], high=row[peer])
        for row in rows
        for peer in PEERS
    ]
    conclude("digits", runs, targets)


if __name__ == "__main__":
    main()
