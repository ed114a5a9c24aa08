"""Make up the tutorial's log: four weeks of offers to 3,000 customers, as a spreadsheet saves it.

A newsletter earns nothing at once, but raises interest. A coupon pays only with students.
"""

import sys

import numpy as np
import pandas as pd

CUSTOMERS, WEEKS = 3000, 4
OFFERS, CHANCES = np.array(["coupon", "newsletter", "nothing"]), np.array([0.25, 0.25, 0.5])

random = np.random.default_rng(0)
segment = random.choice(["student", "family", "business"], CUSTOMERS)
interest, weeks = random.uniform(0, 1, CUSTOMERS), []
for week in range(WEEKS):
    chosen = random.choice(len(OFFERS), CUSTOMERS, p=CHANCES)
    offer = OFFERS[chosen]
    coupon = (offer == "coupon") * np.where(segment == "student", 6, -4)
    profit = 10 * interest + coupon - (offer == "newsletter") + random.normal(0, 2, CUSTOMERS)
    state = {
        "customer": np.arange(CUSTOMERS),
        "week": week,
        "segment": segment,
        "interest": interest,
    }
    weeks.append(
        pd.DataFrame(state | {"offer": offer, "chance": CHANCES[chosen], "profit": profit})
    )
    interest = np.clip(interest + np.where(offer == "newsletter", 0.2, -0.05), 0, 1)
pd.concat(weeks).round(3).to_csv(sys.argv[1], sep=";", decimal=",", index=False)
