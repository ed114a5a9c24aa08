from offbeat import OfflineData, OfflinePreLearner, TorchLearner
from offbeat.algos import ALGORITHMS


def streamed(data, name="iql", **settings):
    """Every row that the algorithm would train on."""
    prelearner = OfflinePreLearner.for_algorithm(
        ALGORITHMS[name](), data.spec, scale_observations=False, scale_rewards=False, **settings
    )
    columns = data.sample(1, prelearner=prelearner)[0].load(0, 0)
    order = columns["obs"][:, -1].argsort(kind="stable")
    return {name: values[order] for name, values in columns.items()}


def policy_from(source, algorithm, updates, options=None, **settings):
    data = source if isinstance(source, OfflineData) else OfflineData(source, **options or {})
    prelearner = OfflinePreLearner.for_algorithm(algorithm, data.spec, **settings)
    learner = TorchLearner(algorithm, prelearner.spec, total_updates=updates)
    learner.update_from_iterator(data.sample(64, prelearner=prelearner), updates)
    return learner.policy()
