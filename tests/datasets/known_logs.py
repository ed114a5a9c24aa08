"""A seeded log, as each tool would lay it out and as each container would hold it.

For each of `LAYOUTS`, `containers[name](arrange(episodes), folder)` writes it, and gives what to
read.
"""

import csv
import gzip
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.feather as feather

from tests.datasets import containers
from tests.datasets.containers import Episode, tensor_feature
from tests.datasets.logs import run, write_jsonl, write_parquet
from tests.datasets.readers.dialects import test_reagent_logs as reagent
from tests.datasets.readers.dialects.test_episode_stores import minari
from tests.datasets.readers.text_files import packed


def any_lengths(random, shortest=1):
    """One is the longest, because several would rightly be taken for a time limit."""
    lengths = random.integers(shortest, 15, random.integers(9, 16))
    return random.permutation([*lengths, 15]).tolist()


def equal_lengths(random):
    return [int(random.integers(4, 12))] * int(random.integers(5, 12))


def paired_lengths(random):
    """Three environments with 12 steps each, as the writers of `containers` need."""
    return [n for first in random.integers(3, 10, 3).tolist() for n in (first, 12 - first)]


def single_steps(random):
    return [1] * int(random.integers(20, 60))


def draw(seed, layout):
    """Odd seeds have discrete actions. Both kinds of end occur, if the layout can tell them."""
    random = np.random.default_rng(seed)
    width, action_width = int(random.integers(layout.narrowest, 7)), int(random.integers(1, 4))
    is_discrete = seed % 2 if layout.discrete is None else layout.discrete
    lengths = layout.lengths(random)
    ends = [*layout.ends, *random.choice(layout.ends, len(lengths) - len(layout.ends)).tolist()]

    def episode(steps, terminated):
        obs = 5 * random.normal(size=width) + random.normal(0, 0.1, (steps + 1, width)).cumsum(0)
        amounts = random.uniform(-1, 1, (steps, action_width)).astype(np.float32)
        actions = random.integers(3, size=steps) if is_discrete else amounts
        rewards = random.choice([-1, 1], steps) * random.integers(1, 200, steps) / 64
        return Episode(obs.astype(np.float32), actions, rewards.astype(np.float32), terminated)

    return list(map(episode, lengths, random.permutation(ends).tolist()))


# Layouts of rows. Each makes a list of dicts, or a list of such lists with one for each file.


def steps(episode):
    obs, actions, rewards = (a.tolist() for a in (episode.obs, episode.actions, episode.rewards))
    for step, action in enumerate(actions):
        is_last = step == len(actions) - 1
        yield {
            "step": step,
            "obs": obs[step],
            "action": action,
            "reward": rewards[step],
            "next_obs": obs[step + 1],
            "terminated": is_last and episode.terminated,
            "truncated": is_last and not episode.terminated,
            "done": is_last,
        }


def table(episodes, names, **computed):
    """Each of `names` is a key of `steps` or `episode`, or `key:column` to rename one."""
    chosen = [(name.partition(":")[0], name.rpartition(":")[2]) for name in names.split()]
    rows = ({"episode": n} | row for n, episode in enumerate(episodes) for row in steps(episode))
    return [
        {column: row[key] for key, column in chosen} | {k: f(row) for k, f in computed.items()}
        for row in rows
    ]


def columns_of(names, **computed):
    return partial(table, names=names, **computed)


def zeroed(row):
    return {name: np.zeros_like(cell).tolist() for name, cell in row.items()}


transition_rows = columns_of("obs action reward next_obs terminated truncated")


def shuffled(rows):
    return [rows[at] for at in np.random.default_rng(len(rows)).permutation(len(rows))]


def zero_tail(episodes):
    rows = transition_rows(episodes)
    return rows + [zeroed(rows[0])] * 40


def reset_rows(episodes):
    rows = transition_rows(episodes[:1])
    for episode in episodes[1:]:
        later = transition_rows([episode])
        reset = {"obs": rows[-1]["next_obs"], "reward": 0.0, "next_obs": later[0]["obs"]}
        rows += [later[0] | reset | {"terminated": False, "truncated": False}, *later]
    return rows


def interleaved(episodes, arrange=transition_rows, name="env_id"):
    envs = [[row | {name: env} for row in arrange(episodes[env::3])] for env in range(3)]
    return [row for turn in zip_longest(*envs) for row in turn if row]


def row_for_each_observation(episodes, leads, name="observation"):
    """Each has the action that led to it, or else the one taken there. The odd one has zeros."""
    rows = []
    for episode in episodes:
        acts = table([episode], "action reward")
        acts.insert(0 if leads else len(acts), zeroed(acts[0]))
        for at, (obs, act) in enumerate(zip(episode.obs.tolist(), acts, strict=True)):
            ends = {"is_last": at == len(acts) - 1}
            ends["is_terminal"] = ends["is_last"] and episode.terminated
            going = {"discount": float(not ends["is_terminal"])}
            rows.append({name: obs, **act, **going, "is_first": at == 0, **ends})
    return rows


def dreamer(episodes):
    return [row_for_each_observation([episode], True, "position") for episode in episodes]


def drq(episodes):
    """It has no flags, and keeps single numbers as vectors of one."""
    return [
        [
            {"observation": row["position"], "action": row["action"]}
            | {"reward": [row["reward"]], "discount": [row["discount"]]}
            for row in rows
        ]
        for rows in dreamer(episodes)
    ]


def torchrl_next(row):
    flags = {name: [row[name]] for name in ("done", "terminated", "truncated")}
    return {"observation": row["next_obs"], "reward": [row["reward"]], **flags}


lerobot_rows = columns_of(
    "obs:observation.state action episode:episode_index step:frame_index "
    "reward:next.reward terminated:next.done",
    timestamp=lambda row: row["step"] / 32,
    task_index=lambda row: 0,
)

vowpal_wabbit = columns_of(
    "action:_label_Action",
    _label_cost=lambda row: -row["reward"],
    _label_probability=lambda row: 0.25,
    a=lambda row: [(row["action"] + rank) % 3 for rank in range(3)],
    c=lambda row: {"User": {f"f{at}": value for at, value in enumerate(row["obs"])}},
)

events = columns_of(
    "",
    session=lambda row: {"id": row["episode"], "closed": row["terminated"]},
    request=lambda row: {"features": row["obs"], "retries": 0},
    reply=lambda row: {"choice": row["action"], "bill": {"cost": -row["reward"]}},
)


def reagent_rows(episodes):
    is_discrete = episodes[0].actions.ndim == 1
    return table(
        episodes,
        "step:sequence_number reward",
        mdp_id=lambda row: f"m{row['episode']}",
        state_features=lambda row: dict(enumerate(row["obs"], 8)),
        action=lambda row: row["action"] if is_discrete else dict(enumerate(row["action"], 99)),
        possible_actions=lambda row: [1, 1, 1] if is_discrete else [],
    )


def reagent_timeline(episodes):
    """An action is named, so that an empty name can mark the end."""
    rows = reagent_rows(episodes)
    if episodes[0].actions.ndim == 1:
        rows = [row | {"action": str(row["action"]), "possible_actions": [*"012"]} for row in rows]
    return reagent.timeline(rows)


# Containers of rows


def stacked(rows):
    """An array for each column, and a group for each column of dicts."""
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    return {
        name: stacked(cells) if isinstance(cells[0], dict) else np.array(cells)
        for name, cells in columns.items()
    }


def leaves(row, dot="."):
    return {name.replace("/", dot): cell for name, cell in containers.by_path(row)}


def text_cells(rows):
    """A header and rows of cells, in which a list is written as text."""
    cells = [[str(c) if isinstance(c, list) else c for c in leaves(row).values()] for row in rows]
    return [list(leaves(rows[0])), *cells]


def spread(row):
    """With a column for each number of a list."""
    return {
        f"{name}_{at}" if isinstance(cell, list) else name: value
        for name, cell in row.items()
        for at, value in enumerate(cell if isinstance(cell, list) else [cell])
    }


def write_csv(rows, folder, opener=open, encoding="utf-8", has_header=True, **dialect):
    with opener(folder / "log.csv", "wt", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows(text_cells(rows)[not has_header :])
    return folder / "log.csv"


def write_json_array(rows, folder):
    (folder / "log.json").write_text(json.dumps(rows, indent=1))
    return folder / "log.json"


def write_arrow(rows, folder):
    feather.write_feather(pa.Table.from_pylist(rows), folder / "log.arrow", chunksize=17)
    return folder / "log.arrow"


def write_xlsx(rows, folder, has_header=True):
    return containers.write_xlsx(folder / "log.xlsx", log=text_cells(rows)[not has_header :])


def through(arrange, write):
    return lambda content, folder: write(arrange(content), folder)


def write_tfrecord(rows, folder):
    return containers.write_examples(folder / "log.tfrecord", [leaves(row, "/") for row in rows])


JSON = {
    "JSON Lines": lambda rows, folder: write_jsonl(folder / "log.jsonl", rows),
    "JSON array": write_json_array,
}
CELLS = {
    "CSV": write_csv,
    "gzipped TSV": partial(write_csv, opener=gzip.open, delimiter="\t"),
    "UTF-16 CSV": partial(write_csv, encoding="utf-16", delimiter=";"),
    "xlsx": write_xlsx,
}
TREES = {name: write for name, write in containers.CONTAINERS.items() if name != "memory"}
ROWS = {
    "Parquet": lambda rows, to: write_parquet(to / "log.parquet", pa.Table.from_pylist(rows)),
    "Arrow": write_arrow,
    **JSON,
    **CELLS,
    "TFRecord": write_tfrecord,
    **{name: through(stacked, write) for name, write in TREES.items()},
    "pickled rows": containers.write_pickle,
}
HEADERLESS = {
    "CSV": partial(write_csv, has_header=False),
    "text with spaces": partial(write_csv, has_header=False, delimiter=" "),
    "xlsx": partial(write_xlsx, has_header=False),
    **{name: through(lambda rows: text_cells(rows)[1:], write) for name, write in JSON.items()},
    **{
        name: through(lambda rows: np.array(text_cells(rows)[1:], float), write)
        for name, write in TREES.items()
        if containers.can_hold(name, "matrix")
    },
}


def write_files(write, files, folder):
    (folder / "files").mkdir()
    for number, rows in enumerate(files):
        written = write(rows, folder)
        written.rename(folder / "files" / written.name.replace("log", f"trial-{number}"))
    return folder / "files"


def in_files(*names):
    return {name: partial(write_files, ROWS[name]) for name in names or ROWS}


# Tools with containers of their own


def write_store(rows, folder):
    run("convert", ROWS["Parquet"](rows, folder), folder / "store")
    return folder / "store"


def write_rlds(rows, folder):
    starts = [at for at, row in enumerate(rows) if row["is_first"]]
    episodes = [stacked(rows[a:b]) for a, b in zip(starts, [*starts[1:], None], strict=True)]
    features = {
        name: tensor_feature(array.dtype.name.replace("float64", "float32"), *array.shape[1:])
        for name, array in episodes[0].items()
    }
    records = [leaves({"steps": arrays}, "/") for arrays in episodes]
    return containers.write_tfds(folder, records, **features)


def write_lerobot(rows, folder, version):
    files = {}
    for row in rows:
        number = row["episode_index"]
        name = f"episode_{number:06d}" if version == 2 else f"file-{number // 4:03d}"
        files.setdefault(name, []).append(row)
    for name, held in files.items():
        write_parquet(folder / f"data/chunk-000/{name}.parquet", pa.Table.from_pylist(held))
    index = [{"episode_index": row["episode_index"]} for row in rows if not row["frame_index"]]
    (folder / "meta").mkdir()
    if version == 2:
        write_jsonl(folder / "meta/episodes.jsonl", index)
    else:
        write_parquet(folder / "meta/episodes/chunk-000/file-000.parquet", stacked(index))
    (folder / "meta/info.json").write_text(json.dumps({"codebase_version": f"v{version}.0"}))
    return folder


def d3rlpy_v1(episodes):
    arrays = stacked(table(episodes, "obs:observations action:actions reward:rewards"))
    flags = stacked(table(episodes, "terminated:terminals done:episode_terminals"))
    return arrays | flags | {"discrete_action": episodes[0].actions.ndim == 1}


def d3rlpy_v2(episodes):
    members = {"columns": ["observations", "actions", "rewards", "terminated"]}
    for number, episode in enumerate(episodes):
        members[f"observations_{number}"] = episode.obs[:-1]
        members[f"actions_{number}"] = episode.actions.reshape(len(episode.actions), -1)
        members[f"rewards_{number}"] = episode.rewards[:, None]
        members[f"terminated_{number}"] = episode.terminated
    return members | {"num_episodes": len(episodes)}


def write_datasets(members, folder):
    """d3rlpy keeps single values as data sets too, and not as attributes."""
    import h5py

    with h5py.File(folder / "log.h5", "w") as root:
        root.update(members)
    return folder / "log.h5"


def write_minari(episodes, folder, storage):
    names = "action:actions reward:rewards terminated:terminations truncated:truncations"
    space = {"type": "Box", "dtype": "float32", "shape": episodes[0].obs.shape[1:]}
    if storage == "hdf5":
        arrays = [stacked(table([each], names)) | {"observations": each.obs} for each in episodes]
        return minari(folder, dict(enumerate(arrays)), space)
    for number, episode in enumerate(episodes):
        rows = table([episode], names)
        padded = zip([*rows, zeroed(rows[0])], episode.obs.tolist(), strict=True)
        place = folder / str(number)
        place.mkdir()
        written = ROWS[storage]([row | {"observations": obs} for row, obs in padded], place)
        written.rename(written.with_stem("part-0"))
    (folder / "metadata.json").write_text(json.dumps({"observation_space": json.dumps(space)}))
    return folder


rllib_rows = columns_of(
    "episode:eps_id step:t obs action:actions reward:rewards next_obs:new_obs "
    "terminated:terminateds truncated:truncateds"
)


def write_sample_batches(rows, folder, pack=np.ndarray.tolist):
    """Batches end in the middle of episodes."""
    batches = [stacked(rows[first : first + 16]) for first in range(0, len(rows), 16)]
    lines = [
        {"type": "SampleBatch"} | {k: pack(a) if "obs" in k else a.tolist() for k, a in b.items()}
        for b in batches
    ]
    return write_jsonl(folder / "output.json", lines)


def write_packed_columns(rows, folder):
    cells = [{name: packed(np.float32(row[name])) for name in ("obs", "new_obs")} for row in rows]
    return ROWS["Parquet"]([row | own for row, own in zip(rows, cells, strict=True)], folder)


def write_rllib_episodes(episodes, folder):
    """In chunks of five steps, each of which looks back one step."""

    def chunk(number, episode, first):
        back, is_last = min(first, 1), first + 5 >= len(episode.actions)

        def series(array, count):
            held = array[first - back : first + count]
            data = {b"nd": True, b"type": held.dtype.str, b"shape": held.shape}
            return {"data": data | {b"data": held.tobytes()}, "lookback": back, "finalized": True}

        return {
            "id_": f"e{number}",
            "observations": series(episode.obs, 6),
            "actions": series(episode.actions, 5),
            "rewards": series(episode.rewards, 5),
            "t_started": first,
            "is_terminated": is_last and episode.terminated,
            "is_truncated": is_last and not episode.terminated,
        }

    items = [
        msgpack.packb(chunk(number, episode, first))
        for number, episode in enumerate(episodes)
        for first in range(0, len(episode.actions), 5)
    ]
    return write_parquet(folder / "log.parquet", {"item": items})


def write_reagent(rows, folder, kind):
    return reagent.written(folder / "log", rows, kind)


REAGENT = {kind: partial(write_reagent, kind=kind) for kind in ("json", "parquet", "arrow")}


@dataclass(frozen=True)
class Layout:
    name: str
    arrange: Callable
    containers: Mapping[str, Callable]
    flags: str | Callable = ""  # or a function of what `arrange` gave
    has_final: bool = True  # whether the observation after an episode's last step is kept
    has_final_row: bool = False  # whether that observation is a row of its own
    dropped: Callable = lambda episodes: 0
    lengths: Callable = any_lengths
    ends: tuple[bool, ...] = (True, False)  # whether an episode may terminate, or be truncated
    discrete: bool | None = None
    narrowest: int = 1
    warnings: tuple[str, ...] = ()  # the first sentence of each


def episode_step(episodes):
    each = list(map(containers.with_final_observations, episodes))
    return {name: np.stack([arrays[name] for arrays in each]) for name in each[0]}


def of_arrays(name):
    """A layout of `containers`, whose own test has one shape of log."""
    is_free = name not in containers.TREES or name.startswith(("flat", "wrap", "groups", "Diff"))
    lengths = any_lengths if is_free else paired_lengths
    if name == "robomimic":  # its writer needs two steps, and splits the observation
        lengths = partial(any_lengths, shortest=2)
    names = containers.OPTIONS.get(name, {}).get("names")
    return Layout(
        f"arrays, {name}",
        containers.LAYOUTS[name],
        {each: write for each, write in TREES.items() if containers.can_hold(each, name)},
        f"--names {names}" if names else "",
        has_final_row=name.endswith(("T+1", "padded", "dict of lists")),
        lengths=lengths,
        narrowest=3 if name == "robomimic" else 1,
    )


def spread_rows(episodes):
    return list(map(spread, transition_rows(episodes)))


def headerless_flags(rows):
    """A matrix holds every number as a float, so a discrete action has to be declared."""
    return f"--names {','.join(rows[0])}" + " --action-space discrete" * ("action" in rows[0])


RLDS = ROWS | {"TFDS": write_rlds}
LEROBOT = {f"a version {n} folder": partial(write_lerobot, version=n) for n in (2, 3)}
WITH_IDS = columns_of("episode step obs action reward next_obs terminated truncated")
NO_ENDS = ("Episode lengths vary, but no episode terminates",)
# In a folder, names such as `_label_cost` are hidden.
DECISIONS = {name: write for name, write in ROWS.items() if name != "npy folder"}
UNFLAGGED = "obs action reward next_obs"

LAYOUTS = (
    Layout("table", WITH_IDS, ROWS),
    Layout("table with a column for each number", spread_rows, ROWS),
    Layout(
        "table without next observations",
        columns_of("obs action reward terminated truncated"),
        ROWS,
        has_final=False,
    ),
    Layout("table out of order", lambda episodes: shuffled(WITH_IDS(episodes)), ROWS),
    Layout("headerless", spread_rows, HEADERLESS, headerless_flags),
    Layout(
        "legacy code page",
        columns_of("obs:датчики action:команда reward terminated truncated"),
        {"CSV": partial(write_csv, encoding="cp1251")},
        "--encoding cp1251 --column obs=датчики --column action=команда",
        has_final=False,
    ),
    Layout("prepared store", WITH_IDS, {"Parquet": write_store}),
    Layout(
        "nested events",
        events,
        ROWS,
        "--column obs=request.features --column action=reply.choice --column episode=session.id "
        "--column reward=-reply.bill.cost --column terminated=session.closed",
        has_final=False,
    ),
    Layout(
        "bandit",
        columns_of("obs:context action:arm reward"),
        ROWS,
        "--one-step",
        lengths=single_steps,
        ends=(True,),
    ),
    Layout(
        "file for each episode",
        lambda episodes: [table([episode], "obs action reward") for episode in episodes],
        in_files(),
        "--episode-per-file",
        has_final=False,
        ends=(False,),
        warnings=NO_ENDS,
    ),
    Layout(
        "outages",
        columns_of("obs action reward", time=lambda row: 100 * row["episode"] + row["step"]),
        ROWS,
        "--max-gap 1.5",
        has_final=False,
        ends=(False,),
    ),
    Layout("not_done", columns_of(UNFLAGGED, not_done=lambda row: 1.0 - row["terminated"]), ROWS),
    Layout(
        "masks",
        columns_of(
            UNFLAGGED,
            masks=lambda row: 1.0 - row["terminated"],
            dones_float=lambda row: float(row["done"]),
        ),
        ROWS,
    ),
    Layout(
        "discount",
        columns_of(f"episode {UNFLAGGED}", discount=lambda row: 0.99 * (not row["terminated"])),
        ROWS,
    ),
    Layout(
        "s, a, r, sp",
        columns_of("obs:s action:a reward:r next_obs:sp"),
        ROWS,
        ends=(False,),
        warnings=NO_ENDS,
    ),
    Layout("shuffled", lambda episodes: shuffled(transition_rows(episodes)), ROWS),
    Layout("zero tail", zero_tail, ROWS, dropped=lambda episodes: 40),
    Layout("reset rows", reset_rows, ROWS, dropped=lambda episodes: len(episodes) - 1),
    Layout("interleaved", interleaved, ROWS),
    Layout("interleaved, by an unknown name", partial(interleaved, name="rig"), ROWS),
    Layout(
        "interleaved, with reset rows",
        partial(interleaved, arrange=reset_rows),
        ROWS,
        dropped=lambda episodes: len(episodes) - 3,
    ),
    Layout("Dreamer", dreamer, in_files("NPZ"), has_final_row=True),
    Layout(
        "Dreamer's rows", partial(row_for_each_observation, leads=True), RLDS, has_final_row=True
    ),
    Layout("DrQ", drq, in_files("NPZ"), has_final_row=True),
    Layout(
        "RLDS with a dummy last row",
        partial(row_for_each_observation, leads=False),
        RLDS,
        has_final_row=True,
    ),
    Layout(
        "RLDS with a real last row",
        columns_of(
            "obs:observation action reward done:is_last terminated:is_terminal",
            is_first=lambda row: row["step"] == 0,
            discount=lambda row: 1.0,
        ),
        RLDS,
        has_final=False,
    ),
    Layout(
        "TorchRL's rows",
        columns_of("obs:observation action", done=lambda row: [False], next=torchrl_next),
        ROWS,
    ),
    Layout("LeRobot", lerobot_rows, LEROBOT | ROWS, has_final=False),
    Layout(
        "Vowpal Wabbit", vowpal_wabbit, DECISIONS, lengths=single_steps, ends=(True,), discrete=True
    ),
    Layout("episode, step", episode_step, TREES, has_final_row=True, lengths=equal_lengths),
    Layout("d3rlpy 1", d3rlpy_v1, {"HDF5": write_datasets}, has_final=False),
    Layout("d3rlpy 2", d3rlpy_v2, {"HDF5": write_datasets}, has_final=False),
    Layout(
        "Minari",
        list,
        {name: partial(write_minari, storage=name) for name in ("hdf5", "Arrow", "Parquet")},
    ),
    Layout(
        "RLlib's columns",
        rllib_rows,
        {
            "Parquet": ROWS["Parquet"],
            "packed Parquet": write_packed_columns,
            "SampleBatch": write_sample_batches,
            "packed SampleBatch": partial(write_sample_batches, pack=packed),
        },
        "--raw-actions",
    ),
    Layout("RLlib's episodes", list, {"Parquet": write_rllib_episodes}, "--raw-actions"),
    Layout("ReAgent", reagent_rows, REAGENT, ends=(True,)),
    Layout("ReAgent's timeline", reagent_timeline, REAGENT, ends=(True,)),
)
ARRAY_LAYOUTS = tuple(of_arrays(name) for name in containers.LAYOUTS if name != "matrix")
