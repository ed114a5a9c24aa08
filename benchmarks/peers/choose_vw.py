"""Vowpal Wabbit's --cb_adf. Namespace s holds the context, and a the action or its features."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from choosing import serve
from vowpalwabbit import Workspace


def words(frame, logged, numbers):
    """A line of features for each row. Numbers are scaled, or put in bins too, by the log's."""
    columns = []
    for name in frame:
        values, known = frame[name], logged[name]
        if values.dtype.kind not in "fi":
            columns.append([f"{name}={value}" for value in values])
            continue
        if numbers == "range":
            scaled = (values - known.min()) / (known.max() - known.min() or 1)
        else:
            scaled = (values - known.mean()) / (known.std() or 1)
        columns.append([f"{name}=none" if np.isnan(x) else f"{name}:{x:.4f}" for x in scaled])
        if numbers == "bins":
            bins = np.digitize(values, known.quantile([0.2, 0.4, 0.6, 0.8]))
            columns.append([f"{name}={n}" for n in np.where(values.isna(), -1, bins)])
    return list(map(" ".join, zip(*columns, strict=True)))


@cache
def examples(rows, log, numbers):
    shared, lines = words(rows.context, log.context, numbers), []
    if rows.items is None:
        actions = [f"action={n}" for n in range(rows.choices)] * len(shared)
    else:
        actions = words(rows.items, log.items, numbers)
    for row, context in enumerate(shared):
        offered = [f"|a {each}" for each in actions[row * rows.choices : (row + 1) * rows.choices]]
        if rows is log:
            cost, taken = -rows.reward[row] / log.reward.max(), rows.action[row]
            offered[taken] = f"0:{cost:.5f}:{rows.propensity[row]:.5f} {offered[taken]}"
        lines += [f"shared |s {context}", *offered, ""]
    return "\n".join(lines) + "\n"


def vw(arguments):
    workspace = Workspace(f"--quiet {arguments}")  # given a file, it reads it to the end
    workspace.finish()


def choose(log, fresh, numbers, passes, **flags):
    with TemporaryDirectory() as folder:
        data, model, out = (Path(folder, name) for name in ("data", "model", "out"))
        data.write_text(examples(log, log, numbers))
        repeat = f"--passes {passes} -c --holdout_off"
        vw(f"--cb_adf -b 20 -d {data} -f {model} {repeat} {' '.join(flags.values())}")
        for rows in fresh:
            data.write_text(examples(rows, log, numbers))
            vw(f"-t -i {model} -d {data} -p {out}")
            yield [int(ranking.split(":")[0]) for ranking in out.read_text().split()]


if __name__ == "__main__":
    serve("vowpalwabbit", choose)
