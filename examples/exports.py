"""Make up the raw exports of the three guides: python examples/exports.py shop|ward|kiln"""

import sys

import numpy as np
import pandas as pd

random = np.random.default_rng(0)


def shop() -> None:
    """Visitors buy well-rated products of their own department. The site favours cheap ones."""
    departments = np.array(["garden", "kitchen", "sport"])
    products = pd.DataFrame(
        {
            "sku": [f"P{number:03d}" for number in range(120)],
            "department": random.choice(departments, 120),
            "price": random.uniform(8, 60, 120).round(2),
            "rating": random.uniform(2.5, 5, 120).round(1),
        }
    )
    products[:80].to_csv("products.csv", index=False)
    products.to_csv("products-tomorrow.csv", index=False)
    likes = random.choice(departments, 4000)

    def visits(count: int, stocked: int) -> pd.DataFrame:
        visitor = random.integers(len(likes), size=count)
        lists = [random.permutation(stocked)[: random.integers(3, 9)] for _ in visitor]
        return pd.DataFrame({"visitor_id": visitor, "browsing": likes[visitor], "in_stock": lists})

    def shown(browsing: str, in_stock: np.ndarray) -> tuple[str, float, float]:
        chances = 1 / prices[in_stock] / np.sum(1 / prices[in_stock])
        at = random.choice(len(in_stock), p=chances)
        sku, department, price, rating = rows[in_stock[at]]
        appeal = 2 * (department == browsing) + rating - price / 30 - 5
        return sku, chances[at], price * (random.logistic() < appeal)

    prices, rows, skus = (
        products["price"].to_numpy(),
        products.to_numpy(),
        products["sku"].to_numpy(),
    )
    log, tomorrow = visits(12_000, 80), visits(500, 120)
    log[["sku", "chance", "revenue"]] = list(map(shown, log["browsing"], log["in_stock"]))
    for table, file in ((log, "visits.jsonl"), (tomorrow, "tomorrow.jsonl")):
        table["in_stock"] = [skus[each].tolist() for each in table["in_stock"]]
        table.to_json(file, orient="records", lines=True)


def ward(patients: int = 4000) -> None:
    """A tablet suits mild pain and a drip severe pain. Too large a dose makes patients sick."""
    kilos, pain, days = random.uniform(50, 110, patients), random.uniform(2, 9, patients), []
    for day in range(3):
        drug = random.choice(["none", "tablet", "drip"], patients, p=[0.3, 0.4, 0.3])
        is_given = [drug == "tablet", drug == "drip"]
        strength = random.uniform(0.2, 1, patients) * (drug != "none")
        nausea = random.random(patients) < 0.02 + 0.5 * (strength * 80 / kilos - 0.6).clip(0)
        effect = np.select(is_given, [2.5 - 0.25 * pain, 0.5 * pain - 1.5])
        later = (pain - effect * strength**0.5 + random.normal(0.3, 0.4, patients)).clip(0, 10)
        mg = np.select(is_given, [1000 * strength, 10 * strength], np.nan)
        row = {"patient": range(patients), "day": day, "kilos": kilos, "pain": pain, "drug": drug}
        outcomes = {"relief": pain - later - nausea, "nausea": 1 * nausea, "discharged": day == 2}
        days.append(pd.DataFrame(row | {"mg": mg} | outcomes))
        pain = later
    pd.concat(days).round(2).to_csv("ward.csv", index=False)


def kiln(minutes: int = 20_000) -> None:
    """Operators trim the gas slowly, each shift to a habit of its own, and mostly run cold."""
    heat, load, gas, rows = 880.0, 10.0, 48.0, []
    for habit in np.repeat(random.normal(48, 2.5, minutes // 100), 100):
        gas += np.clip(0.3 * (habit + 0.05 * (885 - heat) - gas) + random.normal(0, 1.2), -2, 2)
        rows.append((heat, load, gas))
        heat += 0.3 * (640 + 6 * gas - 4 * load - heat) + random.normal(0, 1)
        load += 0.05 * (10 - load) + random.normal(0, 0.4)
    table = pd.DataFrame(rows, columns=["heat", "load", "gas_sp"]).round(2)
    table.insert(0, "timestamp", pd.date_range("2025-03-01", periods=minutes, freq="min"))
    is_down = np.repeat(random.random(minutes // 50) < 0.1, 50)
    table[~is_down].to_csv("kiln.csv", index=False)


{"shop": shop, "ward": ward, "kiln": kiln}[sys.argv[1]]()
