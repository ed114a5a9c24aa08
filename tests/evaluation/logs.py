"""Small logs with one fault each, and verdicts on written policies."""

import numpy as np
import pyarrow as pa

from offbeat import select

BY_SIGN = "rule:obs_x > 0"
DAY = np.timedelta64(1, "D")
NEW_YEAR = np.datetime64("2025-01-01", "s")


def decisions(rows=2000, seed=0, chance=0.5, reward=None, noise=1.0, logs_chance=True):
    """By default action 1 pays where x > 0. Functions get x, a hidden number and the action."""
    random = np.random.default_rng(seed)
    x, other, hidden = random.normal(size=(3, rows))
    of_one = np.broadcast_to(chance(x, hidden) if callable(chance) else chance, rows)
    action = (random.random(rows) < of_one).astype(int)
    mean = reward(x, hidden, action) if reward else np.sign(x) * action
    log = {"obs_x": x, "obs_other": other, "action": action}
    log["reward"] = mean + noise * random.normal(size=rows)
    if logs_chance:
        log["propensity"] = np.where(action, of_one, 1 - of_one)
    return log, hidden


def customers(episodes=800, steps=6, seed=0, leave=(0.02, 0.3), chance=0.5, pay=None):
    """Action 1 earns more at once, and drives more of them away."""
    random, parts = np.random.default_rng(seed), []
    alive, (trait, hidden) = np.arange(episodes), random.normal(size=(2, episodes))
    last = np.zeros(episodes, int)
    for step in range(steps):
        of_one = chance(hidden[alive]) if callable(chance) else np.full(len(alive), chance)
        action = (random.random(len(alive)) < of_one).astype(int)
        left = random.random(len(alive)) < np.take(leave, action)
        mean = pay(action, last[alive], hidden[alive]) if pay else 1 + 0.2 * action
        part = {"episode_id": alive, "step": np.full(len(alive), step), "obs": trait[alive]}
        part |= {"action": action, "reward": random.normal(mean, 0.3), "terminated": left}
        parts.append(pa.table(part | {"propensity": np.where(action, of_one, 1 - of_one)}))
        last[alive], alive = action, alive[~left]
    return pa.concat_tables(parts)


def exported(log, days, steps=6):
    """What a window of so many days shows of episodes that began on any day."""
    joined = np.random.default_rng(1).integers(1 - steps, days, size=len(log))
    day = joined[log["episode_id"].to_numpy()] + log["step"].to_numpy()
    log = log.append_column("timestamp", pa.array(NEW_YEAR + day * DAY))
    return log.filter((day >= 0) & (day < days))


def judged(policy, log, **options):
    table = pa.table(log)
    one_step = {} if "step" in table.column_names else {"one_step": True}
    return select(policy, table, **one_step | options)


def check(outcome, name):
    [found] = [each for each in outcome["checks"] if each["name"] == name]
    return found


def failed(outcome):
    return [each["name"] for each in outcome["checks"] if not each["passed"]]


def holds(interval, truth):
    return interval["low"] <= truth <= interval["high"]
