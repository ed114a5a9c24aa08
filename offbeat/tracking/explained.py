"""An explanation in the words that the terminal and the report page share."""

import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from offbeat.tracking.summary import number
from offbeat.tracking.wording import count

Node = Mapping[str, Any]

_CLOSE, _ROUGH = 0.9, 0.75
_MOST_FEATURES, _SLIGHT = 12, 0.005


def percent(share: float) -> str:
    """Only none is 0%, and only all is 100%."""
    if 0 < share < 0.001 or 0.999 < share < 1:
        return "<0.1%" if share < 0.5 else ">99.9%"
    return f"{share:.{int(0 < share < 0.01 or 0.99 < share < 1)}%}"


def amount(value: float, signed: bool = False) -> str:
    return number(float(f"{value:.3g}"), signed=signed)


def label(value: object) -> str:
    if isinstance(value, bool | float):
        return str(value).lower().removesuffix(".0")
    return str(value)


@dataclass(frozen=True)
class Explained:
    outcome: Mapping[str, Any]

    @property
    def closeness(self) -> str:
        """A policy that nearly always does one thing is easy to agree with, so the rest counts."""
        fidelity, constant = self.outcome["fidelity"], self.outcome["constant_fidelity"]
        if fidelity > 1 - 1e-9:
            return "exact"
        gained = (fidelity - constant) / max(1 - constant, 1e-9)
        if fidelity >= _CLOSE and (gained >= 0.5 or fidelity >= 0.99):
            return "close"
        return "rough" if fidelity >= _ROUGH and gained >= 0.2 else "low"

    @property
    def headline(self) -> str:
        return {
            "exact": "The tree matches the policy on every tested row",
            "close": "The tree follows the policy closely",
            "rough": "The tree gives only the outline of the policy",
            "low": "Fidelity is low: the tree misses much of what the policy does",
        }[self.closeness]

    @property
    def fidelity(self) -> Iterator[str]:
        """Sentences."""
        found, measure = self.outcome, self.outcome["measure"]
        rows = f"{count(found['rows']['tested'], 'row')} that it was not fitted to"
        own, constant = found["fidelity"], found["constant_fidelity"]
        if measure in ("agreement", "candidates"):
            other = "A fixed or random pick" if measure == "candidates" else "One fixed action"
            yield (
                f"It picks what the policy picks in {percent(own)} of {rows}. "
                f"{other} would agree in {percent(constant)}."
            )
        else:
            own, constant = (f"{round(each, 2) + 0:.2f}" for each in (own, constant))
            yield (
                f"Its fidelity is {own} on {rows}, where 1 is a perfect copy. "
                f"One fixed action would score {constant}."
            )
        for part in found["parts"] if measure == "r2" or found["parts"][1:] else ():
            if "typical_error" in part:
                yield (
                    f"For {part['name']} it is typically off by {amount(part['typical_error'])} "
                    f"(R² {round(part['fidelity'], 2) + 0:.2f})."
                )
            else:
                yield f"For {part['name']} it agrees in {percent(part['fidelity'])}."
        if self.closeness in ("rough", "low"):
            deeper = "A larger --depth may come closer. " * (self.levels == found["depth"])
            yield f"{deeper}A verdict on the rule is no verdict on the policy."

    @property
    def leaves(self) -> list[Node]:
        return [node for node, _ in self.nodes() if "action" in node]

    @property
    def levels(self) -> int:
        return max(level for _, level in self.nodes())

    def nodes(self, node: Node | None = None, level: int = 0) -> Iterator[tuple[Node, int]]:
        node = node or self.outcome["tree"]
        yield node, level
        for branch in node.get("branches", ()):
            yield from self.nodes(branch, level + 1)

    def match(self, leaf: Node) -> str:
        errors = leaf["typical_errors"]
        said = (
            [] if leaf["agreement"] is None else [f"policy agrees in {percent(leaf['agreement'])}"]
        )
        if errors:
            said.append(f"typically off by {' and '.join(map(amount, errors.values()))}")
        return ", ".join(said) or "too few to test"

    @property
    def pasted_rule(self) -> str:
        """As one word of a shell's command."""
        rule: str = self.outcome["rule"]
        if not rule.isprintable():  # only a column's name can make it so
            escaped = "".join(
                chr(byte) if 32 <= byte < 127 and chr(byte) not in "'\\" else f"\\x{byte:02x}"
                for byte in rule.encode(errors="replace")
            )
            return f"$'{escaped}'"
        if "'" not in rule or "!" in rule:  # within double quotes, nothing escapes a !
            return shlex.quote(rule)
        return '"' + re.sub(r'(["$`\\])', r"\\\1", rule) + '"'

    @property
    def departure(self) -> str:
        found = self.outcome["departures"]
        margins = [f"{s['part']} by more than {amount(s['margin'])}" for s in found["shifts"]]
        if margins[3:]:
            margins = ["an amount by more than about half of its usual spread"]
        choice = "it makes another choice, or " * (self.outcome["measure"] == "mixed")
        counted = f" That is where {choice}it moves {' or '.join(margins)}." if margins else ""
        return f"The policy departs from the log in {percent(found['share'])} of the rows.{counted}"

    @property
    def changes(self) -> list[tuple[str, str, str, str]]:
        """What changes, from what, to what, and how much."""
        found = self.outcome["departures"]
        rows = [
            (c["part"], label(c["logged"]), label(c["policy"]), f"in {percent(c['share'])} of rows")
            for c in found["changes"]
        ]
        for each in found["shifts"]:
            size = f"{amount(each['shift'], True)}; a row typically moves by "
            rows.append(
                (f"mean {each['part']}", *_means(each), size + amount(each["typical_change"]))
            )
        for each in found["features"]:
            shift = each["policy"] - each["logged"]
            if each["word"] is None:
                rows.append((f"mean {each['feature']}", *_means(each), amount(shift, True)))
            elif abs(shift) >= _SLIGHT:
                name = f"{each['feature']} is {label(each['word'])}"
                shares = percent(each["logged"]), percent(each["policy"])
                rows.append((name, *shares, f"{100 * shift:+.1f} points"))
        return rows

    @property
    def places(self) -> list[tuple[str, str, str]]:
        """The kind of rows, its share of all rows, and the share of it that departs."""
        return [
            (" and ".join(each["when"]), percent(each["rows"]), percent(each["share"]))
            for each in self.outcome["departures"]["where"]
        ]

    @property
    def importance_means(self) -> str:
        if self.outcome["measure"] in ("agreement", "candidates"):
            return "The share of the policy's decisions that change when a feature is shuffled."
        return (
            "How far the policy's actions move when a feature is shuffled. "
            "At 100% they move as far as they differ between any two rows."
        )

    @property
    def heeded(self) -> list[tuple[str, float]]:
        found = [(each["feature"], each["importance"]) for each in self.outcome["importance"]]
        return [each for each in found if each[1]][:_MOST_FEATURES]

    @property
    def other_features(self) -> Iterator[str]:
        found = self.outcome["importance"]
        groups = {
            "Less than these": [each for each in found if each["importance"]][_MOST_FEATURES:],
            "No effect": [each for each in found if each["importance"] == 0],
            "The policy fails when shuffled": [e for e in found if e["importance"] is None],
        }
        for title, members in groups.items():
            names = [each["feature"] for each in members]
            more = f" and {len(names) - _MOST_FEATURES} more" * (len(names) > _MOST_FEATURES)
            if names:
                yield f"{title}: {', '.join(names[:_MOST_FEATURES])}{more}."
        if not found:
            yield "The log has no features."


def _means(change: Node) -> tuple[str, str]:
    return number(change["logged"]), number(change["policy"])
