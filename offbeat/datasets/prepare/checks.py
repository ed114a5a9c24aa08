"""What a user should be told about a log that can be trained on all the same."""

import re
import shlex
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from offbeat.core.spaces import ActionSpace, Continuous, Mixed, MultiDiscrete, entry_names
from offbeat.core.spec import Moments
from offbeat.datasets.columns.features import is_named
from offbeat.datasets.columns.layout import FILE_COLUMN, ColumnLayout
from offbeat.datasets.columns.mixing import FEW_CHOICES
from offbeat.datasets.columns.rows import Fault
from offbeat.datasets.columns.spellings import MISSING, count_numbers, loosely
from offbeat.datasets.columns.vocabulary import Vocabulary
from offbeat.datasets.options import DataOptions, as_flags
from offbeat.datasets.prepare.assembly import Sightings, Tally
from offbeat.datasets.prepare.dirty_values import Spikes
from offbeat.datasets.prepare.sharding import Summary
from offbeat.datasets.prepare.staging import Locator
from offbeat.datasets.readers.base import Declared
from offbeat.datasets.roles import (
    loosely_matching,
    named_columns,
    outcome_columns,
    partners_of,
    plain,
)
from offbeat.errors import listing, printable

_MANY_EPISODES = 3
_MANY_NUMBERS = 3
_FEW_VALUES = 100
_MANY_LABELS = 30
_LARGE_CELL = 1000
_SPIKES_SHOWN = 5
_SAYS_MISSING = re.compile(rf"NaN|not in most|'({MISSING})' is not a number", re.IGNORECASE)
_BOUNDS_SLACK = 1e-4  # of the range; float32 logs land a hair outside float64 bounds


def is_fragmented(tally: Tally, options: DataOptions) -> bool:
    """Whether rows that came in no order have mostly been left as pieces of episodes."""
    flagged = tally.returns.count - tally.loose_ends
    are_many = tally.loose_ends > tally.rows / 5 or tally.loose_ends > flagged > 0
    return options.chain == "rejoin" and are_many


def episode_end_warnings(
    tally: Tally, options: DataOptions, roles: Container[str] = ()
) -> Iterator[str]:
    if is_fragmented(tally, options):
        yield (
            "The rows are in no order, and their observations do not show which follows which. "
            "Each transition is sound, but the episodes and returns are those of pieces, so no "
            "policy can be judged on this log. If it has episode ids and step numbers, name them "
            "with --column episode=NAME --column step=NAME."
        )
        return
    if options.one_step:
        return
    longest, limit = max(tally.lengths), options.time_limit
    sharing = tally.unexplained_lengths[longest]
    if longest != limit and sharing >= max(_MANY_EPISODES, 2 * tally.lengths[longest - 1]):
        # Where a column tells terminations from other ends, the limit changes nothing.
        is_flagged = "terminated" in roles and options.episode_end == "truncated"
        is_edited = limit and (options.where or options.shift or options.max_gap)
        if longest > 1 and not (is_flagged or is_edited):
            yield (
                f"{sharing:,} of the longest episodes have exactly {longest:,} steps, and the time "
                f"limit is {f'{limit:,}' if limit else 'not known'}. If they were cut off there, "
                f"pass --time-limit {longest}, so that their ends are not taken for terminations."
            )
        elif longest == 1 and not tally.terminated_episodes:
            yield "Every episode has one step. If each row is its own decision, pass --one-step."
    elif limit and longest > limit:
        yield f"An episode has {longest:,} steps, more than the --time-limit of {limit:,}."
    # Where every end is flagged as a truncation, the log has settled the question.
    is_open = tally.unexplained_lengths.total() > 1 and not (
        tally.terminated_episodes or options.max_gap
    )
    if len(tally.lengths) > 1 and is_open and "terminated" not in roles:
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
    texts = [
        (field.name, field.categories)
        for field in vocabulary.observations.fields
        if not any(
            loosely_matching(name, [field.column, field.name]) for name in options.categorical
        )
    ]
    if space := vocabulary.candidates:
        labels = [name.removeprefix(f"{space.column}.") for name in options.categorical]
        texts += [
            (field.name, field.categories)
            for field in space.fields
            if field.name != space.id_name and not is_named((field.column, *field.keys), labels)
        ]
    names = entry_names(layout.action)
    for entry, choice in (vocabulary.mixed or dict(enumerate(vocabulary.choices))).items():
        if all(isinstance(label, str) for label in choice.labels):
            texts.append((names[entry], tuple(map(str, choice.labels))))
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


def role_warnings(layout: ColumnLayout, declared: Declared, summary: Summary) -> Iterator[str]:
    """Columns that may have been given the wrong role, or none."""
    roles, options, rewards = layout.roles, layout.options, summary.statistics.reward
    if "obs" not in roles and "obs" not in options.columns and layout.ignored:
        yield (
            "No column is taken as the observation, so the policy has no context. If it should "
            f"see any of {listing(layout.ignored)}, name them with --column obs=NAME."
        )
    if "obs" in roles and not ("next_obs" in {*roles, *options.columns} or options.one_step):
        later = [*partners_of(roles["obs"], layout.ignored).values()]
        later += [*named_columns("next_obs", layout.ignored), *declared.columns.get("next_obs", ())]
        if later:
            yield (
                f"{listing(dict.fromkeys(later), 4)} is not read, since not every column of the "
                "observation has a next value, so the following row stands in. If the rows are not "
                "in order, name one for each with --column next_obs=NAME,..."
            )
    costs = [name for name in layout.ignored if plain(name) in ("cost", "costs", "penalty")]
    if costs and "reward" not in {*roles, *options.columns}:
        flag = as_flags({"columns": {"reward": f"-{costs[0]}"}})
        yield f"There is no reward. To learn to keep {printable(costs[0])} low, pass {flag}."
    if "reward" in roles and rewards.low == rewards.high == (0,):
        lost = (
            summary.tally.returns.low != summary.tally.returns.high or summary.tally.returns.low[0]
        )
        yield f"Every reward in {printable(roles['reward'][0])} is 0" + (
            ", but for the last rows of truncated episodes, which are not trained on. If those "
            "episodes really ended, pass --episode-end terminated."
            if lost
            else ", so only --algo bc can learn from this log. If the reward is elsewhere, name it "
            "with --column reward=NAME, or make it with --derive."
        )
    if (
        roles.get("weight")
        and "weight" not in options.columns
        and plain(roles["weight"][0]) == "weight"
    ):
        name, mean = (
            printable(roles["weight"][0]),
            summary.weight_sum / summary.statistics.transitions,
        )
        if not 0.5 <= mean <= 2:
            yield (
                f"The column {name} weights each row's loss, but it averages {mean:.3g}, where "
                f"sample weights average about 1. If it is a measurement, list it in --column "
                f"obs=..., or pass --column weight= with no name. "
                f"--column weight={name} confirms it."
            )


def filling_hint(layout: ColumnLayout, faults: Sequence[Fault]) -> str:
    observed = {name for f in layout.obs + layout.next_obs for name in (f.name, f.column)}
    lacks = any(f.column in observed and _SAYS_MISSING.search(f.cause) for f in faults)
    return " To fill missing observations, pass --on-missing fill." * (
        lacks and not layout.options.fills
    )


def spike_warnings(
    spikes: Mapping[str, list[Spikes]], layout: ColumnLayout, locator: Locator
) -> Iterator[str]:
    for role, found in spikes.items():
        names = _entry_names(layout)[role]
        clipped = "It is clipped, so that it cannot spoil the scaling. " * (role != "reward")
        for each in found[:_SPIKES_SHOWN]:
            name = printable(names[each.entry])
            more = f" (and {each.count - 1:,} more rows)" if each.count > 1 else ""
            is_large = abs(each.value) > max(abs(each.low), abs(each.high))
            how = "absurdly large beside" if is_large else "far from"
            what = "a logger's code for no reading" if each.is_sentinel else "a spike"
            emptied = shlex.quote(f"{name}=nullif({name}, {each.value:.10g})")
            mend = f"--derive {emptied} --on-missing fill"
            if role != "obs" or name.endswith("]") or not each.is_sentinel:
                mend = "--derive or --where"
            yield (
                f"{locator.place(each.first_row)}{more}, column {name}: {each.value:.7g} is "
                f"{how} the rest, which run from {each.low:.4g} to "
                f"{each.high:.4g}, and looks like {what}. {clipped}"
                f"If it is real, pass --spikes keep. To treat it as missing, pass {mend}."
            )
        if rest := found[_SPIKES_SHOWN:]:
            yield f"Spikes are clipped in {listing(names[each.entry] for each in rest)} too."


def unexpected(tally: Tally, layout: ColumnLayout, found_streams: bool) -> Tally:
    """Without what the options account for: reused ids, and breaks that --chain keeps."""
    options, ids = layout.options, layout.roles.get("episode", ())
    is_cut = options.where or options.max_gap or options.chain in ("split", "rejoin")
    are_streams = found_streams or ids == (FILE_COLUMN,) or layout.has_stream_ids
    if is_cut or are_streams or options.reset_rows == "drop":
        tally = replace(tally, reused_ids=Sightings())
    return replace(tally, next_obs_differs=Sightings()) if options.chain == "keep" else tally


def _spelling_twins(words: Sequence[str]) -> list[str]:
    """The first words that are alike but for case, character width, spacing or a full stop."""
    groups = defaultdict(list)
    for word in words:
        groups[loosely(word)].append(repr(word))
    return next((group for group in groups.values() if len(group) > 1), [])


def continuity_warnings(tally: Tally, locator: Locator) -> Iterator[str]:
    findings = {
        "an episode id is used again after its episode ended; each use counts as an episode": (
            tally.reused_ids
        ),
        "a duplicate step: its number repeats within the episode": tally.duplicate_steps,
        "missing steps: the step number jumps": tally.missing_steps,
        "the next observation differs from the next row's observation. --chain split ends "
        "episodes there, rejoin reorders the rows, and keep goes on": tally.next_obs_differs,
        "the propensity is missing, zero or not a number": tally.unusable_propensities,
    }
    for finding, seen in findings.items():
        if seen.count:
            more = f" (and {seen.count - 1:,} more rows)" if seen.count > 1 else ""
            yield f"{locator.place(seen.first_row)}{more}: {finding}."


def _entry_names(layout: ColumnLayout) -> dict[str, list[str]]:
    return {
        "obs": entry_names(layout.obs),
        "action": entry_names(layout.action),
        "reward": list(layout.roles.get("reward", ())),
    }


def value_warnings(summary: Summary, layout: ColumnLayout, locator: Locator) -> Iterator[str]:
    names = _entry_names(layout)
    for role, outlier in summary.outliers.items():
        yield (
            f"{locator.place(outlier.row)}, column {printable(names[role][outlier.entry])}: "
            f"the {role} value of magnitude {outlier.size:,.6g} is absurdly large; "
            f"most stay within {outlier.typical:.3g}."
        )
    for role, noun in (("obs", "observation"), ("action", "action")):
        moments = getattr(summary.statistics, role)
        constant = np.flatnonzero(np.equal(moments.low, moments.high))
        constant = constant[constant < len(names[role])]  # not the marks of missing values
        if role == "action" and layout.candidates:
            continue
        if len(constant) and moments.count > 1:
            yield f"Constant {noun} columns: {listing(names[role][at] for at in constant)}."


def shape_warnings(summary: Summary, layout: ColumnLayout) -> Iterator[str]:
    if _is_one_hot(summary) and not layout.candidates:
        column = printable(layout.action[0].name)
        yield (
            "The actions look one-hot, but each number is taken as an action of its own, so a "
            "policy may set several or none. Make the chosen action's label with --derive, as in "
            f"'{column}=list_position({column}, 1) - 1' for one column of lists."
        )
    for field in layout.obs:
        if len(field.shape) > 2 and field.size > _LARGE_CELL:
            yield (
                f"{printable(field.name)} has the shape {field.shape} and is taken as plain "
                "numbers. An image is uint8, with two or three axes."
            )


def many_label_warnings(space: ActionSpace, layout: ColumnLayout) -> Iterator[str]:
    """An amount that is written as integers, beside a choice."""
    if (
        not isinstance(space, MultiDiscrete)
        or layout.options.action_space
        or layout.options.rules < 2
    ):
        return
    parts = dict(zip(entry_names(layout.action), space.parts, strict=True))
    many = [
        n for n, part in parts.items() if part.size > _MANY_LABELS and type(part.labels[0]) is int
    ]
    if many and (few := [name for name in parts if name not in many]):
        yield (
            f"{listing(many)} holds many different whole numbers, each of which is taken as a "
            f"choice. If it is an amount, pass {as_flags({'categorical': few})}. "
            "--action-space discrete ends this warning."
        )


def whole_action_warnings(
    values: set[float], summary: Summary, layout: ColumnLayout, space: Continuous | None = None
) -> Iterator[str]:
    """For continuous actions. `values` are all that they take, if they may be choices."""
    if layout.options.action_space is not None:
        return
    entries = [choice.entry for choice in space.choices] if isinstance(space, Mixed) else []
    if not entries and 0 < len(values) <= _FEW_VALUES and all(map(float.is_integer, values)):
        yield (
            f"The actions ({listing(sorted(values), 5)}) are whole numbers written as floats, and "
            "are taken as continuous. If they are choices, pass --action-space discrete."
        )
        return
    sample, names = np.concatenate(summary.action_samples), entry_names(layout.action)
    few = {
        entry: seen
        for entry, seen in enumerate(map(np.unique, sample.T))
        if 1 < len(seen) <= min(FEW_CHOICES, len(sample) / 4) and (seen == seen.round()).all()
    }
    are_open = [entry for entry in few if entry not in entries and not layout.named_choices]
    if not are_open or _is_one_hot(summary):
        return
    fields = [field for field in layout.action for _ in range(field.size)]
    shown = [f"{printable(names[at])} ({listing(few[at].astype(int), 5)})" for at in are_open]
    mend = "Round those when acting, or give each a column of its own with --derive and pass "
    flag = "--categorical NAME"
    if all(fields[entry].size == 1 for entry in are_open):
        named = dict.fromkeys(fields[entry].name for entry in sorted(entries + are_open))
        mend, flag = "If they are choices, pass ", as_flags({"categorical": tuple(named)})
    yield (
        f"The action has only a few whole numbers in {listing(shown, 4, 200)}, but they are "
        "written as floats and taken as continuous, so a policy may answer with numbers between "
        f"them. {mend}{printable(flag, 200)}. --action-space continuous ends this warning."
    )


def _is_one_hot(summary: Summary) -> bool:
    taken = summary.statistics.action
    is_flags = len(taken.mean) > 1 and min(taken.low) >= 0 and max(taken.high) == 1
    share = np.array(taken.mean)
    is_binary = is_flags and np.allclose(taken.variance, share * (1 - share))
    return is_binary and bool(np.isclose(sum(taken.mean), 1))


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
