"""A verdict or an explanation as lines for a terminal."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence

from offbeat.errors import printable
from offbeat.tracking.explained import Explained, percent
from offbeat.tracking.summary import Summary, number
from offbeat.tracking.wording import plain

_WIDTH, _LONGEST_TEXT, _WIDEST_CELL = 100, 2000, 56


def verdict_lines(summary: Summary) -> Iterator[str]:
    unit = f"{plain(summary.unit)}s"
    sections = {
        f"Verdict: {summary.verdict}": _verdict(summary),
        "What would settle it": _bullets(summary.would_settle),
        "Checks": _checks(summary),
        "Assumptions that no log can test": _bullets(summary.assumptions),
        "Subgroups, with intervals widened for their number": _table(
            ("Subgroup", unit, "Baseline", summary.gain_name, ""),
            [
                (f"{e['column']} = {e['label']}", f"{e['episodes']:,}", e["baseline"], e["gain"],
                 plain(e["verdict"]).lower())
                for e in summary.subgroups
            ],
        ),
        "Other outcomes": _table(
            ("Column", "Baseline", "Policy", "Change", ""),
            [
                (e["column"], e["baseline"].point, e["value"].point, e["change"], e["direction"])
                for e in summary.outcomes
            ],
        ),
        "Guards": _bullets(
            f"{plain(each['status'])}: {each['rule']}. {each['message']}" for each in summary.guards
        ),
        f"Ranking, on other {summary.unit}s than the verdict": _ranking(summary),
        "Estimators": _estimators(summary),
        "Diagnostics": _table(None, summary.diagnostics),
    }  # fmt: skip
    return _titled(sections)


def explanation_lines(explained: Explained) -> Iterator[str]:
    tree = [*_wrapped(" ".join(explained.fidelity)), *_bullets(explained.outcome["notes"]), ""]
    departures = [
        *_wrapped(explained.departure),
        *_table(None, [(w, old, "->", new, size) for w, old, new, size in explained.changes]),
        *_bullets(
            f"It departs in {share} of the rows where {when} ({rows} of all rows)."
            for when, rows, share in explained.places
        ),
    ]
    importance = [
        *_wrapped(explained.importance_means),
        *_table(None, [(name, f"{percent(share):>5}") for name, share in explained.heeded]),
        *(line for text in explained.other_features for line in _wrapped(text)),
    ]
    return _titled(
        {
            explained.headline: [*tree, *(f"  {line}" for line in tree_lines(explained))],
            "The tree as a POLICY, quoted for a shell": [f"  {explained.pasted_rule}"],
            "Where the policy departs from the log": departures,
            "Which features matter": importance,
        }
    )


def tree_lines(explained: Explained) -> Iterator[str]:
    for node, level in explained.nodes():
        when = f"if {printable(node['when'], _LONGEST_TEXT)}:" if level else "always:"
        indent = "    " * max(level - 1, 0)
        if "action" in node:
            facts = f"{percent(node['share'])} of rows; {explained.match(node)}"
            yield f"{indent}{when} {printable(node['action'], _LONGEST_TEXT)}  ({facts})"
        elif level:
            yield indent + when


def _titled(sections: Mapping[str, Iterable[str]]) -> Iterator[str]:
    for title, body in sections.items():
        if lines := list(body):
            yield from ("", title, *lines)


def _verdict(summary: Summary) -> Iterator[str]:
    gain = summary.gain
    yield from _wrapped(f"{summary.policy}: {summary.headline}.")
    if gain.value is not None:
        interval = f", with a {summary.level} interval from {gain.range}" if gain.range else ""
        yield f"  {summary.gain_name}: {gain.point}{interval}."
    elif gain.range:
        yield f"  {summary.gain_name}: unknown. The range of logged returns allows {gain.range}."
    yield from _wrapped(f"Policy: {summary.value}. Baseline: {summary.baseline}.")
    yield from _wrapped(f"{summary.measure} {summary.notice}")
    yield from _bullets(summary.reasons)


def _checks(summary: Summary) -> Iterator[str]:
    passed = []
    for each in summary.checks:
        if each["status"] == "passed":
            passed.append(each["title"].lower())
            continue
        yield from _bullets([f"{plain(each['status'])}: {each['title']} ({each['name']})."])
        is_said = each["message"] in summary.reasons
        for text in ("" if is_said else each["message"], each["advice"]):
            yield from _wrapped(text, "    ", "    ")
    if passed:
        yield from _bullets([f"Passed: {', '.join(passed)}."])


def _ranking(summary: Summary) -> Iterator[str]:
    if len(summary.ranking) > 1:
        for path, score in summary.ranking:
            yield f"  {'no score' if score is None else number(score):>10}  {printable(path, 200)}"


def _estimators(summary: Summary) -> Iterator[str]:
    rows = [
        (each["title"] + ", decides" * each["decides"], each["value"].point, each["gain"])
        for each in summary.estimates
    ]
    yield from _table(("Estimator", "Value", f"{summary.gain_name} (95% interval)"), rows)
    for names, reason in summary.withheld:
        yield from _wrapped(f"Withheld: {names}. {reason[:1].upper()}{reason[1:]}")


def _wrapped(text: str, first: str = "  ", later: str = "  ") -> list[str]:
    """A path or a flag stays whole, so that it can be copied."""
    return textwrap.wrap(
        printable(text, _LONGEST_TEXT) if text else "",
        _WIDTH,
        initial_indent=first,
        subsequent_indent=later,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _bullets(texts: Iterable[str]) -> Iterator[str]:
    for text in texts:
        yield from _wrapped(text, "  - ", "    ")


def _table(header: Sequence[str] | None, rows: Sequence[Sequence[object]]) -> Iterator[str]:
    lines = [header, *rows] if header and rows else rows
    cells = [[text and printable(text, _WIDEST_CELL) for text in map(str, row)] for row in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield f"  {'  '.join(map(str.ljust, row, widths))}".rstrip()
