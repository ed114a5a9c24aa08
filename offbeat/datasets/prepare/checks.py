"""What a user should be told about a log that can be trained on all the same."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from unicodedata import normalize

import numpy as np

from offbeat.core.spaces import Continuous, entry_names
from offbeat.core.spec import Moments
from offbeat.datasets.columns.layout import ColumnLayout
from offbeat.datasets.columns.spellings import count_numbers
from offbeat.datasets.columns.vocabulary import Vocabulary
from offbeat.datasets.options import DataOptions
from offbeat.datasets.prepare.assembly import Tally
from offbeat.datasets.prepare.sharding import Summary
from offbeat.datasets.prepare.staging import Locator
from offbeat.datasets.roles import matching, outcome_columns
from offbeat.errors import listing, printable

_MANY_EPISODES = 3
_MANY_NUMBERS = 3
_BOUNDS_SLACK = 1e-4  # of the range; float32 logs land a hair outside float64 bounds


def episode_end_warnings(tally: Tally, options: DataOptions) -> Iterator[str]:
    if options.one_step:
        return
    longest, limit = max(tally.lengths), options.time_limit
    sharing = tally.unexplained_lengths[longest]
    if longest != limit and sharing >= max(_MANY_EPISODES, 2 * tally.lengths[longest - 1]):
        if longest > 1:
            yield (
                f"{sharing:,} of the longest episodes have exactly {longest:,} steps, and the time "
                f"limit is {f'{limit:,}' if limit else 'not known'}. If they were cut off there, "
                f"pass --time-limit {longest}, so that their ends are not taken for terminations."
            )
        elif not tally.terminated_episodes:
            yield "Every episode has one step. If each row is its own decision, pass --one-step."
    elif limit and longest > limit:
        yield f"An episode has {longest:,} steps, more than the --time-limit of {limit:,}."
    # Where every end is flagged as a truncation, the log has settled the question.
    if len(tally.lengths) > 1 and tally.unexplained_lengths and not tally.terminated_episodes:
        yield (
            "Episode lengths vary, but no episode terminates. If the shorter ones really ended, "
            "pass --episode-end terminated, or name the end flag with --column terminated=NAME."
        )


def column_warnings(
    layout: ColumnLayout, vocabulary: Vocabulary, options: DataOptions
) -> Iterator[str]:
    outcomes = outcome_columns(layout.ignored)
    if outcomes and not {"obs", "action"} <= options.columns.keys():
        yield (
            f"Left out {listing(outcomes)}: such a name suggests an outcome, which a policy cannot "
            "know when it acts. To use it, list it in --column obs=... or --column action=..."
        )
    intended = matching(options.categorical, [*layout.columns, *layout.ignored], "", "")
    texts = [
        (f.name, f.categories) for f in vocabulary.observations.fields if f.column not in intended
    ]
    for name, choice in zip(entry_names(layout.action), vocabulary.choices, strict=False):
        if all(isinstance(label, str) for label in choice.labels):
            texts.append((name, tuple(map(str, choice.labels))))
    for name, words in texts:
        if twins := _spelling_twins(words or ()):
            yield (
                f"Column {printable(name)} has the values {listing(twins, 4)}, which differ only "
                "in spelling. Each counts as a category of its own."
            )
        if words and (numbers := count_numbers(words)) >= _MANY_NUMBERS:
            yield (
                f"Column {printable(name)} begins mostly with text, so its values are taken as "
                f"categories, but {numbers:,} of the {len(words):,} are numbers. If it holds "
                "numbers, mend the cells that do not."
            )


def _spelling_twins(words: Sequence[str]) -> list[str]:
    """The first words that are alike but for case, character width, spacing or a full stop."""
    groups = defaultdict(list)
    for word in words:
        groups["".join(normalize("NFKC", word).casefold().rstrip(".").split())].append(repr(word))
    return next((group for group in groups.values() if len(group) > 1), [])


def continuity_warnings(tally: Tally, locator: Locator) -> Iterator[str]:
    findings = {
        "an episode id is used again after its episode ended; each use counts as an episode": (
            tally.reused_ids
        ),
        "a duplicate step: its number repeats within the episode": tally.duplicate_steps,
        "missing steps: the step number jumps": tally.missing_steps,
        "the next observation differs from the next row's observation": tally.next_obs_differs,
        "the propensity is missing, zero or not a number": tally.unusable_propensities,
    }
    for finding, seen in findings.items():
        if seen.count:
            more = f" (and {seen.count - 1:,} more rows)" if seen.count > 1 else ""
            yield f"{locator.place(seen.first_row)}{more}: {finding}."


def value_warnings(summary: Summary, layout: ColumnLayout, locator: Locator) -> Iterator[str]:
    names = {
        "obs": entry_names(layout.obs),
        "action": entry_names(layout.action),
        "reward": list(layout.roles.get("reward", ())),
    }
    for role, outlier in summary.outliers.items():
        yield (
            f"{locator.place(outlier.row)}, column {printable(names[role][outlier.entry])}: "
            f"the {role} value of magnitude {outlier.size:,.6g} is absurdly large; "
            f"most stay within {outlier.typical:.3g}."
        )
    for role, noun in (("obs", "observation"), ("action", "action")):
        moments = getattr(summary.statistics, role)
        constant = np.flatnonzero(np.equal(moments.low, moments.high))
        if len(constant) and moments.count > 1 and names[role]:
            yield f"Constant {noun} columns: {listing(names[role][at] for at in constant)}."


def bounds_warnings(logged: Moments, space: Continuous, owner: str) -> Iterator[str]:
    """`owner` says whose bounds those of `space` are."""
    low, high = (
        (-1.0, 1.0) if space.logged_normalized else (np.array(space.low), np.array(space.high))
    )
    slack = _BOUNDS_SLACK * (high - low)
    if (np.less(logged.low, low - slack) | np.greater(logged.high, high + slack)).any():
        yield (
            f"Actions are out of bounds: they run from {min(logged.low):,.6g} to "
            f"{max(logged.high):,.6g}, but {owner} allows {np.min(low):g} to {np.max(high):g}. "
            "Training clips them."
        )
