"""A made-up shop whose visitors change from day to day. A visit has three offers of a coupon.

    python shop.py history             writes logs/2026-03-01.parquet, a day of random offers
    python shop.py DAY PORT            has the server decide that day, and writes outcomes/DAY.csv

Visitors grow less interested, the app's coupons wear off, and on the 9th a channel `tv` appears.
"""

import json
import sys
from collections.abc import Callable
from contextlib import closing
from datetime import date
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pandas as pd

OFFERS, STEPS, VISITS = np.array(["none", "small", "big"]), 3, 1500
FIRST_DAY = date(2026, 3, 1)


def visits(day: date, offer: Callable[[pd.DataFrame], np.ndarray], count: int) -> pd.DataFrame:
    age, random = (day - FIRST_DAY).days, np.random.default_rng(day.toordinal())
    channel = random.choice(["app", "web", "tv"][: 2 + (age >= 8)], count)
    interest, fatigue, steps = random.normal(0.5 - age / 30, size=count), np.zeros(count), []
    for step in range(STEPS):
        rows = pd.DataFrame({"episode_id": [f"{day}-{n}" for n in range(count)], "step": step})
        rows = rows.assign(channel=channel, interest=interest.round(3), fatigue=fatigue.round(3))
        action = offer(rows)
        small = 0.2 + 0.3 * interest + (channel == "app") * (0.9 - age / 20)
        big = 0.1 - 0.6 * interest - 0.5 * fatigue + 1.5 * (channel == "tv")
        margin = 1 + np.select([action == "small", action == "big"], [small, big], 0.8 * interest)
        reward = (margin + random.normal(0, 0.5, count)).round(3)
        steps.append(rows.assign(action=action, reward=reward, terminated=step == STEPS - 1))
        interest = 0.8 * interest + random.normal(0, 0.5, count)
        fatigue = 0.6 * fatigue + (action == "big")
    return pd.concat(steps).assign(date=day.isoformat())


def true_value(day: date, act: Callable[[pd.DataFrame], np.ndarray]) -> float:
    """Of a visit on that day. Every policy meets the same visitors."""
    return STEPS * float(visits(day, act, 50_000).reward.mean())


def write_history() -> None:
    random = np.random.default_rng(0)
    log = visits(FIRST_DAY, lambda rows: random.choice(OFFERS, len(rows)), VISITS)
    log.assign(log_propensity=np.log(1 / 3)).to_parquet(f"logs/{FIRST_DAY}.parquet", index=False)


def serve_a_day(day: date, port: int) -> None:
    ids = []
    with closing(HTTPConnection("127.0.0.1", port)) as server:

        def ask(visit: dict) -> str:
            labels = {name: visit.pop(name) for name in ("episode_id", "step")}
            server.request("POST", "/act", json.dumps({"obs": visit, **labels}))
            answer = json.load(server.getresponse())
            ids.append(answer["decision_id"])
            return answer["action"]

        log = visits(day, lambda rows: np.array([*map(ask, rows.to_dict("records"))]), VISITS)
    outcomes = log.assign(decision_id=ids)[["decision_id", "date", "reward", "terminated"]]
    outcomes.to_csv(f"outcomes/{day}.csv", index=False)


if __name__ == "__main__":
    for folder in ("logs", "decisions", "outcomes"):
        Path(folder).mkdir(exist_ok=True)
    if sys.argv[1] == "history":
        write_history()
    else:
        serve_a_day(date.fromisoformat(sys.argv[1]), int(sys.argv[2]))
