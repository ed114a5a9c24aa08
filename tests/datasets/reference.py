"""The rules about data, written naively a row at a time, for the real code to be held against.

An episode is a list of logged rows, each a dict. An observation is a number that names its row.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Transition:
    obs: float
    action: float
    reward: float
    next_obs: float | None  # None after a termination, where it counts for nothing
    terminated: bool
    step: int
    next_action: float | None


def terminates(episode, time_limit=None, episode_end="truncated"):
    steps = sum(row["action"] is not None for row in episode)
    flags = {
        name for row in episode for name in ("terminated", "truncated", "done") if row.get(name)
    }
    if "terminated" in flags:
        return True
    if "truncated" in flags:
        return False
    if "done" in flags:
        return steps != time_limit
    return episode_end == "terminated" and (time_limit is None or steps < time_limit)


def transitions(episode, **options):
    acted = [row for row in episode if row["action"] is not None]
    found = []
    for step, row in enumerate(acted):
        following = episode[step + 1] if step + 1 < len(episode) else {}
        terminal = row is acted[-1] and terminates(episode, **options)
        next_obs = None if terminal else row.get("next_obs", following.get("obs"))
        if terminal or next_obs is not None:
            found.append(
                Transition(
                    row["obs"],
                    row["action"],
                    row["reward"],
                    next_obs,
                    terminal,
                    step,
                    following.get("action"),
                )
            )
    return found


def episode_return(episode):
    return sum(row["reward"] or 0 for row in episode)


def look_ahead(steps, gamma):
    """The discounted reward of these consecutive transitions, and the discount after them."""
    total, discount = 0.0, 1.0
    for transition in steps:
        total += discount * transition.reward
        discount *= 0 if transition.terminated else gamma
    return total, discount


def training_rows(steps, gamma, n):
    """What a pre-learner should make of an unbroken stretch of transitions, by observation."""
    rows = {}
    for index, transition in enumerate(steps):
        spanned = steps[index : index + n]
        reward, discount = look_ahead(spanned, gamma)
        return_to_go, tail_discount = look_ahead(steps[index:], gamma)
        rows[transition.obs] = {
            "action": transition.action,
            "reward": reward,
            "discount": discount,
            "steps": len(spanned),
            "terminated": spanned[-1].terminated,
            "next_obs": spanned[-1].next_obs,
            "next_action": spanned[-1].next_action,
            "has_next_action": spanned[-1].next_action is not None,
            "return_to_go": return_to_go,
            "tail_discount": tail_discount,
            "final_obs": steps[-1].next_obs,
        }
    return rows
