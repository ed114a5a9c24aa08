"""The plain names that the terminal and the report page give to what a result holds."""

CHECKS = {
    "size": "Amount of data",
    "support": "Coverage of the policy's actions",
    "propensities": "Chances of the logged actions",
    "history": "Influence of earlier steps",
    "left_out": "Columns left out",
    "independence": "Independence of episodes",
    "drift": "Change over time",
    "cut_offs": "Episodes cut short",
    "horizon": "Number of steps judged",
    "lists": "How candidates were listed",
    "limits": "Limits on a change",
    "rare_rewards": "Rare huge rewards",
    "leak": "Features that give the reward away",
    "reward": "Choice of reward",
    "holdout": "Judging on episodes that were not trained on",
    "weights": "Weights of the episodes",
    "agreement": "Agreement between estimators",
}
ESTIMATORS = {
    "is": "Importance sampling",
    "wis": "Weighted importance sampling",
    "pdis": "Per-step importance sampling",
    "wpdis": "Weighted per-step importance sampling",
    "dr": "Doubly robust",
    "wdr": "Weighted doubly robust",
    "fqe": "Fitted model of future rewards",
}
ONE_STEP_ESTIMATORS = ESTIMATORS | {"fqe": "Fitted model of the reward"}
DIAGNOSTICS = {
    "unsupported_share": "Share of the policy's actions that the log hardly takes",
    "propensities": "Source of the logged actions' chances",
    "effective_sample_size": "Episodes that effectively count after weighting",
    "mean_weight": "Average weight (should be near 1)",
    "fqe_bellman_error_left": "Error left in the fitted model",
    "fqe_error_on_logged_policy": "The fitted model's miss on the logged policy",
}
ALGORITHMS = {
    "awac": "advantage-weighted actor-critic",
    "bc": "behaviour cloning",
    "bcq": "batch-constrained Q-learning",
    "cql": "conservative Q-learning",
    "dr": "doubly robust policy learning",
    "dt": "Decision Transformer",
    "flowbc": "behaviour cloning by flow matching",
    "fql": "flow Q-learning",
    "ifql": "implicit flow Q-learning",
    "iql": "implicit Q-learning",
    "marwil": "advantage-weighted imitation learning",
    "rebrac": "revisited behaviour-regularised actor-critic",
    "regression": "reward regression",
    "spibb": "safe policy improvement from counts",
    "td3awr": "twin-critic learning with advantage-weighted cloning",
    "td3bc": "twin-critic learning with behaviour cloning",
    "tree": "a shallow policy tree",
}
METRICS = {
    "evaluation/return_mean": "Return in the environment",
    "actor_loss": "Loss of the policy",
    "critic_loss": "Loss of the model of actions' worth",
    "flow_loss": "Loss of the clone of the logged policy",
    "aim_loss": "Loss of the model of the return to aim for",
    "reward_loss": "Loss of the model of the reward",
    "value_loss": "Loss of the model of situations' worth",
    "temperature_loss": "Loss that tunes the policy's randomness",
    "multiplier_loss": "Loss that tunes the policy's caution",
    "held_out/critic_loss": "Held-out loss of the model of actions' worth",
    "held_out/action_agreement": "Agreement with held-out logged actions",
    "q_mean": "Predicted worth of the logged actions",
    "value_mean": "Predicted worth of the logged situations",
    "updates_per_second": "Updates per second",
}


def plain(name: str, names: dict[str, str] | None = None) -> str:
    """A name that the table lacks, such as a status or a plugin's metric, is spelt as words."""
    words = name.replace("_", " ")
    return (names or {}).get(name, words[:1].upper() + words[1:])


def algorithm(name: str) -> str:
    return f"{ALGORITHMS[name]} ({name})" if name in ALGORITHMS else name


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
