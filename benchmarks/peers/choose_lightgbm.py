"""Reward regression with LightGBM: the action with the largest prediction is chosen."""

import lightgbm
import numpy as np
import pandas as pd
from choosing import serve


def pairs(rows):
    """A row of features for each context and each of its choices."""
    frame = rows.context.loc[rows.context.index.repeat(rows.choices)].reset_index(drop=True)
    if rows.items is None:
        return frame.assign(action=pd.Categorical(frame.index % rows.choices))
    frame = frame.join(rows.items)
    return frame.astype({name: "category" for name in frame if frame[name].dtype.kind == "O"})


def choose(log, fresh, model, weighted=False, **settings):
    settings |= {"num_threads": 1, "verbose": -1, "seed": 0, "min_data_in_bin": 1}
    settings |= {"min_data_per_group": 5, "cat_smooth": 1}  # the defaults suit far more rows
    weight = 1 / log.propensity if weighted else np.ones(len(log.reward))

    def fit(features, rows):
        data = lightgbm.Dataset(features[rows], log.reward[rows], weight=weight[rows])
        return lightgbm.train(settings, data)

    if model == "shared":
        logged = pairs(log).iloc[np.arange(len(log.action)) * log.choices + log.action]
        booster = fit(logged, slice(None))
        return [booster.predict(pairs(rows)).reshape(-1, rows.choices).argmax(1) for rows in fresh]
    boosters = [fit(log.context, log.action == action) for action in range(log.choices)]
    return [np.argmax([each.predict(rows.context) for each in boosters], 0) for rows in fresh]


if __name__ == "__main__":
    serve("lightgbm", choose)
