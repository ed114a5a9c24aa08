"""Small worlds with candidates, mixed actions and limits, whose true values are known."""

import numpy as np
import pandas as pd

ITEMS = 40
_DRAWS = np.random.default_rng(0)
SIZE, FAME = _DRAWS.uniform(-1, 1, 2 * ITEMS), _DRAWS.normal(size=2 * ITEMS)


def offers(random, rows, first=0):
    """From 2 to 6 items a row, of the log's catalogue or, from `first`, of a new one."""
    return [first + random.permutation(ITEMS)[: random.integers(2, 7)] for _ in range(rows)]


def listed(items):
    return [{"sku": f"s{item}", "size": SIZE[item]} for item in items]


def drawn(random, scores):
    chances = np.exp(scores - scores.max()) / np.exp(scores - scores.max()).sum()
    at = random.choice(len(scores), p=chances)
    return at, chances[at]


def shop(rows, seed=0, favour=lambda taste, items: 0 * items, fame=0.0):
    """A reward of taste times size, and `fame` times what no feature shows. The chosen is first."""
    random, found = np.random.default_rng(seed), []
    for taste, items in zip(random.uniform(-1, 1, rows), offers(random, rows), strict=True):
        at, chance = drawn(random, favour(taste, items) + 0.0)
        reward = taste * SIZE[items[at]] + fame * FAME[items[at]] + random.normal(0, 0.2)
        found.append((taste, listed(np.roll(items, -at)), f"s{items[at]}", chance, reward))
    return pd.DataFrame(found, columns=["taste", "candidates", "sku", "propensity", "reward"])


def feed(choose, episodes, seed=0):
    """Three steps. A large item costs a little now, and makes every later step pay much more."""
    random, found, interest = np.random.default_rng(seed), [], np.zeros(episodes)
    for step in range(3):
        lists, obs = (
            list(map(listed, offers(random, episodes))),
            {"interest": interest, "turn": 0 * interest + step},
        )
        chosen = choose(pd.DataFrame(obs), lists, random)
        size = SIZE[[int(sku[1:]) for sku in chosen]]
        reward = interest - 0.3 * size + random.normal(0, 0.1, episodes)
        columns = {"candidates": lists, "sku": chosen, "reward": reward, "terminated": step == 2}
        found.append(
            pd.DataFrame({"episode_id": np.arange(episodes), "step": step} | obs | columns)
        )
        interest = interest + size
    return pd.concat(found, ignore_index=True)


def any_item(obs, lists, random):
    return [items[random.integers(len(items))]["sku"] for items in lists]


def relief(pain, drug, mg):
    """Pills suit slight pain, in doses around 2, and a drip strong pain, in doses around 400."""
    pill, drip = 1 - pain - (mg - 1 - 2 * pain) ** 2, pain - ((mg - 400) / 200) ** 2
    return np.select([drug == "pill", drug == "drip"], [pill, drip], 0)


def ward(rows, seed=0):
    random = np.random.default_rng(seed)
    pain, drug = random.random(rows), random.choice(["none", "pill", "drip"], rows)
    doses = [random.uniform(0.5, 3, rows), random.uniform(200, 700, rows)]
    mg = np.select([drug == "pill", drug == "drip"], doses, 0)
    reward = relief(pain, drug, mg) + random.normal(0, 0.1, rows)
    return pd.DataFrame({"pain": pain, "drug": drug, "mg": mg, "reward": reward})


def heater(choose, episodes, seed=0):
    """Five steps, each of which pays its set-point."""
    random, found, previous = np.random.default_rng(seed), [], np.full(episodes, np.nan)
    for step in range(5):
        turn = np.full(episodes, float(step))
        previous = choose(turn, previous, random)
        columns = {
            "turn": turn,
            "heat": previous,
            "reward": (turn > 0) * previous - (turn == 0) * 9 * previous,
        }
        found.append(
            pd.DataFrame(
                {"episode_id": np.arange(episodes), "step": step, "terminated": step == 4} | columns
            )
        )
    return pd.concat(found, ignore_index=True)
