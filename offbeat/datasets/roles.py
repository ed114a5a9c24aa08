"""Deciding which of a log's columns plays which role."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

from offbeat.errors import InputError, MissingColumn, listing, printable, suggestion

Roles = dict[str, tuple[str, ...]]

# Names are compared after `plain`. Those after the bar count only when none before it is there.
_NAMES = {
    "obs": "obs obses observation observations state states state_features | context features s",
    "action": "action actions act acts | a arm",
    "reward": "reward rewards rew rews | r",
    "next_obs": "next_obs new_obs next_observation next_observations next_state next_states "
    "next_state_features new_state obs_next observation_next state_next | next_s s_next",
    "terminated": "terminated terminateds termination terminations terminal terminals "
    "is_terminal is_terminated",
    "truncated": "truncated truncateds truncation truncations timeout timeouts is_truncated",
    "done": "done dones is_done | is_last episode_terminals episode_end",
    "start": "is_first episode_start episode_starts | start first",
    "episode": "eps_id episode_id episode_ids episode_index episode_idx ep_id mdp_id traj_id "
    "trajectory_id | episode episodes ep trajectory traj",
    "step": "step timestep time_step step_id step_index sequence_number transition_number "
    "frame_index | t iteration",
    "time": "timestamp | time datetime ts",
    "propensity": "propensity propensity_score pscore action_prob action_probability "
    "| all_action_probabilities | predicted_propensity",
    "log_propensity": "log_propensity action_logp action_log_prob log_prob logp",
    # A bare `mask` is no role: several libraries log 1 - done under that name.
    "mask": "action_mask action_masks legal_action_mask legal_actions_mask avail_actions",
    "next_mask": "next_action_mask next_action_masks",
    "weight": "weight sample_weight",
    "candidates": "",  # by its name only beside --action-features
    "group": "",  # only ever declared
}
ROLES = tuple(_NAMES)
_SEVERAL_COLUMNS = ("obs", "next_obs", "action", "episode", "mask", "next_mask", "group")
_PREFIXED = {
    "obs": re.compile(r"(obs|observations?|states?)(_.+|\d+)"),
    "action": re.compile(r"(act|actions?)(_.+|\d+)"),
    "mask": re.compile(r"action_masks?_?\d+"),
}
# Columns such as `state_next_x` or `action_dist_inputs` carry the prefix without being the thing.
_LOOKALIKE = re.compile(
    r"(^|_)(next|new|prev|probs?|probability|probabilities|logp|logits|dist_inputs|masks?)(_|$)"
    r"|^state_(in|out)(_\d+)?$"
)
# A logger's estimates and results, which a policy will not have when it acts.
_OUTCOME = re.compile(
    r"[a-z]+_(values?|vals?|q|q_values?|vf|advantages?|returns?|rewards?|entropy)(_?\d+)?"
)
_ID = re.compile(r"(.+_)?(id|uid|uuid|guid)")
_UNIT = re.compile(
    r"uid|(user|customer|client|visitor|person|patient|subject|member|account|player|student"
    r"|household|device|machine)(_?(id|uuid))?"
)
_ROW_NUMBERS = re.compile(r"(unnamed|index_level)_\d+")  # a pandas index in CSV or Parquet


@lru_cache(maxsize=1 << 18)
def plain(name: str) -> str:
    """A column name without the case, padding and punctuation that people vary."""
    words = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", "_", unicodedata.normalize("NFC", name))
    return re.sub(r"[\W_]+", "_", words.casefold()).strip("_")


def natural(text: str) -> list[str | int]:
    """A sort key that puts part-2 before part-10."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(_pieces(text))]


def assign_roles(
    columns: Sequence[str], chosen: Mapping[str, Sequence[str]], declared: Roles, file: str
) -> Roles:
    """The columns of each role: the user's choice, else the format's, else a known name.

    Choosing no column for a role switches that role off.
    """
    roles = {
        role: matching(names, columns, f"--column {role}", file) for role, names in chosen.items()
    }
    for role, names in roles.items():
        if len(names) > 1 and role not in _SEVERAL_COLUMNS:
            raise InputError(f"--column {role} takes one column, not {listing(names)}.")
    if roles.get("time"):
        roles.setdefault("step", ())
    if roles.get("candidates") and roles.get("obs"):  # a glob may match it
        roles["obs"] = tuple(name for name in roles["obs"] if name not in roles["candidates"])
    for role in ROLES:
        if role in roles:
            continue
        taken = {name for names in roles.values() for name in names}
        free = [name for name in columns if name not in taken]
        if role == "next_obs" and (
            role not in declared or not _as_declared(roles, chosen, declared)
        ):
            roles[role] = _next_columns(roles["obs"], free, file)
        elif role == "next_mask" and not (roles["mask"] and role in declared):
            roles[role] = _next_columns(roles["mask"], free, file)
        elif role in declared:
            available = set(free)
            roles[role] = tuple(name for name in declared[role] if name in available)
        elif role == "time" and roles.get("step"):
            continue
        else:
            roles[role] = _known(role, free, file) or _prefixed(role, free)
    if not roles["obs"] and "obs" not in chosen:
        error = missing_column("obs", "observation", columns, file)
        raise InputError(f"{error} If decisions were made with no context, pass --one-step.")
    if not roles["action"]:
        raise missing_column("action", "action", columns, file)
    return {role: roles[role] for role in ROLES if roles.get(role)}


def _as_declared(roles: Roles, chosen: Mapping[str, Sequence[str]], declared: Roles) -> bool:
    return "obs" not in chosen or roles["obs"] == declared.get("obs")


def named_columns(role: str, columns: Sequence[str]) -> list[str]:
    """Those that have one of the role's known names, or its prefix."""
    known = _NAMES[role].split()
    return [name for name in columns if plain(name) in known] + list(_prefixed(role, columns))


def is_stream_id(name: str) -> bool:
    """Whether it names an environment, whose episodes follow one another."""
    return bool(re.fullmatch(r"env|env(ironment)?_?(ids?|idx|index|num|no)", plain(name)))


def is_id(name: str) -> bool:
    return bool(_ID.fullmatch(plain(name))) or is_unit(name)


def is_unit(name: str) -> bool:
    """Whether it is named like someone or something that many episodes may be about."""
    return bool(_UNIT.fullmatch(plain(name)))


def is_row_number(name: str) -> bool:
    return bool(_ROW_NUMBERS.fullmatch(plain(name)))


def missing_column(role: str, noun: str, columns: Sequence[str], where: str) -> InputError:
    stored = [name for name in columns if not (name[:1] == "-" and name[1:] in columns)]
    return InputError(
        f"{where}: no {noun} column found among {listing(stored, 30)}. "
        f"Name it with --column {role}=NAME."
    )


def matching(
    patterns: Sequence[str], columns: Sequence[str], flag: str, file: str
) -> tuple[str, ...]:
    """The columns that a user's names and globs stand for."""
    found: list[str] = []
    exact = set(columns)
    for pattern in patterns:
        matches = [pattern] if pattern in exact else loosely_matching(pattern, columns)
        if not matches:
            raise MissingColumn(
                f"{file}: there is no column {printable(pattern)!r}, which {flag} names. "
                + suggestion(pattern, columns)
            )
        found += _in_order(matches)
    return tuple(dict.fromkeys(found))


def loosely_matching(pattern: str, columns: Sequence[str]) -> list[str]:
    """As a glob, or else in another case or with other punctuation."""
    return [name for name in columns if _fits_glob(name, pattern)] or [
        name for name in columns if plain(name) == plain(pattern) and "*" not in pattern
    ]


def outcome_columns(columns: Sequence[str]) -> list[str]:
    """Those that carry an observation's or action's prefix, but are named like an outcome."""
    return [
        name
        for name in columns
        if _OUTCOME.fullmatch(plain(name))
        and any(prefix.fullmatch(plain(name)) for prefix in _PREFIXED.values())
    ]


def _fits_glob(name: str, pattern: str) -> bool:
    fits = fnmatchcase(name.strip().lower(), pattern.lower())
    return fits and not is_row_number(name)


def _known(role: str, columns: Sequence[str], file: str) -> tuple[str, ...]:
    for tier in _NAMES[role].split("|"):
        matches = [name for name in columns if plain(name) in tier.split()]
        if len(matches) > 1:
            raise InputError(
                f"{file}: {' and '.join(map(printable, matches))} could each be the {role} column. "
                f"Choose with --column {role}=NAME."
            )
        if matches:
            return tuple(matches)
        if _prefixed(role, columns):
            break
    return ()


def _prefixed(role: str, columns: Sequence[str]) -> tuple[str, ...]:
    if role not in _PREFIXED:
        return ()
    names = [name for name in columns if _PREFIXED[role].fullmatch(plain(name))]
    if role != "mask":
        names = [name for name in names if not _LOOKALIKE.search(plain(name))]
    return _in_order([name for name in names if not _OUTCOME.fullmatch(plain(name))])


def _next_columns(obs: Sequence[str], columns: Sequence[str], file: str) -> tuple[str, ...]:
    """The partner of each observation column, if every one has a partner."""
    partners = list(partners_of(obs, columns).values())
    if len(partners) == len(obs):
        return tuple(partners)
    if len(obs) == 1 and plain(obs[0]) in _NAMES["obs"].split():
        return _known("next_obs", columns, file)
    return ()


def partners_of(obs: Sequence[str], columns: Sequence[str]) -> dict[str, str]:
    """For those of the observation's columns that have one, the column of its next value."""
    by_plain, partners = {plain(name): name for name in columns}, {}
    for column in obs:
        name = plain(column)
        head, _, tail = name.partition("_")
        spellings = (f"next_{name}", f"new_{name}", f"{name}_next", f"{head}_next_{tail}")
        if found := [by_plain[spelling] for spelling in spellings if spelling in by_plain]:
            partners[column] = found[0]
    return partners


def _in_order(names: list[str]) -> tuple[str, ...]:
    """File order, unless the names differ only by a number: those go by the number."""
    stems = {tuple(_pieces(plain(name))[::2]) for name in names}
    return tuple(sorted(names, key=lambda name: natural(plain(name))) if len(stems) == 1 else names)


def _pieces(text: str) -> list[str]:
    return re.split(r"([0-9]{1,100})", text)
