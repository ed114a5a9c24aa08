"""econml's doubly robust learners, for numbered actions and rewards of 0 or 1.

econml takes a model of the propensities, and no column of them. So the logged ones go in as the
control W, which the propensity model hands back and the reward model leaves out.
"""

import warnings

import numpy as np
from choosing import serve
from econml.dr import DRLearner
from econml.policy import DRPolicyForest, DRPolicyTree
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR

FINAL = {
    "ridge": lambda: RidgeCV(np.logspace(-1, 4, 11)),
    "kernel": SVR,
    "forest": lambda: ExtraTreesRegressor(min_samples_leaf=2, max_features=0.3, random_state=0),
}


class Logged(ClassifierMixin, BaseEstimator):
    """A doubly robust score reads only the logged action's propensity."""

    def fit(self, x, action):
        self.classes_ = np.unique(action)
        return self

    def predict_proba(self, x):
        return np.tile(x[:, -1:], len(self.classes_))

    def predict(self, x):
        return np.zeros(len(x), int)


class Reward(RegressorMixin, BaseEstimator):
    """Its input is the context, W, and the one-hot action without its first column."""

    def __init__(self, kind, width):
        self.kind, self.width = kind, width

    def features(self, joined):
        x, others = joined[:, : self.width], joined[:, self.width + 1 :]
        action = np.column_stack([1 - others.sum(1), others])
        if self.kind == "logistic":
            x = (x[:, None] * action[:, :, None]).reshape(len(x), -1)
        return np.hstack([x, action])

    def fit(self, joined, reward):
        model = ExtraTreesRegressor(50, max_features=0.5, random_state=0)
        if self.kind == "logistic":
            model = LogisticRegression(max_iter=1_000)
        self.model_ = model.fit(self.features(joined), reward)
        return self

    def predict(self, joined):
        if self.kind == "logistic":
            return self.model_.predict_proba(self.features(joined))[:, 1]
        return self.model_.predict(self.features(joined))


def choose(log, fresh, learner, reward=None, final=None, **settings):
    """Without `reward`, econml picks and fits both of its first models itself."""
    scaler = StandardScaler().fit(log.context)
    x, controls = scaler.transform(log.context), None
    later = [scaler.transform(rows.context) for rows in fresh]
    settings["random_state"] = 0
    if reward:
        controls = log.propensity[:, None]
        settings |= {"model_regression": Reward(reward, x.shape[1]), "model_propensity": Logged()}
    if learner == "DRLearner":
        settings |= {"model_final": FINAL[final]()} if final else {}
        model = DRLearner(**settings).fit(log.reward, log.action, X=x, W=controls, inference=None)
        effects = [model.const_marginal_effect(each).reshape(len(each), -1) for each in later]
        return [np.pad(each, ((0, 0), (1, 0))).argmax(1) for each in effects]
    if learner == "DRPolicyForest":
        model = DRPolicyForest(n_jobs=1, **settings)
    else:
        model = DRPolicyTree(**settings)
    model.fit(log.reward, log.action, X=x, W=controls)
    return [model.predict(each) for each in later]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    serve("econml", choose)
