"""One known log, arranged in every layout of arrays and written in every container.

`LAYOUTS[name](episodes)` gives a tree, `CONTAINERS[name](tree, folder)` writes it and gives what
to read, and `OPTIONS.get(layout, {})` are the data options that it needs. `can_hold` says which
pairs exist. `write_xlsx`, `write_rlds` and `write_examples` are for the containers of rows.
"""

import gzip
import json
import pickle
import shutil
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np


@dataclass
class Episode:
    obs: np.ndarray  # with the final one
    actions: np.ndarray
    rewards: np.ndarray
    terminated: bool

    def steps(self):
        """As D4RL names them."""
        is_last = np.arange(len(self.actions)) == len(self.actions) - 1
        return {
            "observations": self.obs[:-1],
            "actions": self.actions,
            "rewards": self.rewards,
            "next_observations": self.obs[1:],
            "terminals": is_last & self.terminated,
            "timeouts": is_last & (not self.terminated),
        }


def known_episodes(seed=0, lengths=(4, 8, 7, 5, 6, 6)):
    """Each pair has 12 steps in all, as the layouts with an axis of environments need."""
    rng = np.random.default_rng(seed)

    def values(*shape):
        return rng.normal(size=shape).astype(np.float32)

    def episode(steps, terminated):
        obs = 5 * values(3) + values(steps + 1, 3).cumsum(0) / 9
        return Episode(obs, values(steps, 2), np.ceil(values(steps) * 64) / 64, terminated)

    return [episode(n, i % 3 != 1) for i, n in enumerate(lengths)]


def true_transitions(episodes):
    """As `tests.datasets.logs.transitions` gives them."""
    found = []
    for episode in episodes:
        steps = {name: array.tolist() for name, array in episode.steps().items()}
        for obs, action, reward, following, ends, _ in zip(*steps.values(), strict=True):
            found.append((obs, action, reward, None if ends else following, ends))
    return sorted(found, key=lambda transition: transition[0])


def flat(episodes):
    steps = [episode.steps() for episode in episodes]
    return {name: np.concatenate([each[name] for each in steps]) for name in steps[0]}


def with_final_observations(episode):
    steps = episode.steps()
    del steps["next_observations"]
    return steps | {"observations": episode.obs}


def env_step(episodes):
    envs = [flat(episodes[first : first + 2]) for first in range(0, len(episodes), 2)]
    return {name: np.stack([env[name] for env in envs]) for name in envs[0]}


def step_env(episodes):
    return {name: array.swapaxes(0, 1).copy() for name, array in env_step(episodes).items()}


def padded(episodes):
    steps = list(map(with_final_observations, episodes))
    return {
        name: np.stack([_in_slots(each[name], 9 + (name == "observations")) for each in steps])
        for name in steps[0]
    } | {"lengths": np.array([len(episode.actions) for episode in episodes])}


def robomimic(episodes):
    """It has one flag, which cannot tell a truncation, so that is left unset."""

    def demo(episode):
        steps = episode.steps()
        parts = {
            name: {"a_pos": steps[stored][:, :2], "b_grip": steps[stored][:, 2:]}
            for name, stored in (("obs", "observations"), ("next_obs", "next_observations"))
        }
        dones = steps["terminals"].astype(int)
        dones[-2] = dones[-1]  # the task is solved a step before the recording stops
        states = np.ones((len(dones), 7))
        return (
            parts
            | {"actions": episode.actions, "rewards": episode.rewards}
            | {"dones": dones, "states": states}
        )

    demos = {f"demo_{number * 3}": demo(episode) for number, episode in enumerate(episodes)}
    return {"data": demos, "mask": {"train": np.array([0, 3])}}


def diffusion_policy(episodes):
    ends = np.cumsum([len(episode.actions) for episode in episodes])
    return {"data": flat(episodes), "meta": {"episode_ends": ends}}


def _in_slots(array, slots, shift=0):
    empty = np.zeros((slots - len(array), *array.shape[1:]), array.dtype)
    return np.roll(np.concatenate([array, empty]), shift, axis=0)


def _tianshou_batch(episodes, slots, shift):
    names = ("obs", "act", "rew", "obs_next", "terminated", "truncated")
    batch = dict(zip(names, flat(episodes).values(), strict=True))
    batch["done"] = batch["terminated"] | batch["truncated"]
    return {name: _in_slots(array, slots, shift) for name, array in batch.items()}


def tianshou(episodes, spare=9, shift=0):
    size = sum(len(episode.actions) for episode in episodes)
    position = (size + shift) % (size + spare)
    return {
        "_meta": _tianshou_batch(episodes, size + spare, shift) | {"info": {}, "policy": {}},
        "_size": size,
        "_insertion_idx": position,
        "_indices": np.arange(size + spare),
        "last_index": np.array([position - 1]),
    }


def tianshou_vector(episodes):
    """The first ring has wrapped, the second has not, and the third is empty."""
    rings = [_tianshou_batch(episodes[:4], 24, 5), _tianshou_batch(episodes[4:], 24, 0)]
    return {
        "_meta": {n: _in_slots(np.concatenate([r[n] for r in rings]), 72) for n in rings[0]},
        "_size": 0,
        "_offset": np.array([0, 24, 48]),
        "_lengths": np.array([24, 12, 0]),
        "last_index": np.array([4, 35, 48]),
    }


def stable_baselines(episodes, spare=4, shift=0):
    arrays = step_env(episodes)
    arrays["dones"] = (arrays.pop("terminals") | arrays["timeouts"]).astype(np.float32)
    arrays = {name: _in_slots(array, 12 + spare, shift) for name, array in arrays.items()}
    return arrays | {"pos": shift if not spare else 12, "full": not spare}


def torchrl(episodes, arrange=flat):
    steps = arrange(episodes)
    flags = {"terminated": steps["terminals"], "truncated": steps["timeouts"]}
    flags["done"] = steps["terminals"] | steps["timeouts"]
    later = {name: a[..., None] for name, a in (flags | {"reward": steps["rewards"]}).items()}
    return {
        "observation": steps["observations"],
        "action": steps["actions"],
        "done": np.zeros_like(later["done"]),
        "next": later | {"observation": steps["next_observations"]},
    }


def step_dicts(episodes):
    arrays = flat(episodes)
    return [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]


def step_tuples(episodes):
    return [tuple(step.values()) for step in step_dicts(episodes)]


def structured(episodes):
    arrays = flat(episodes)
    fields = [(name, array.dtype, array.shape[1:]) for name, array in arrays.items()]
    return np.array(step_tuples(episodes), fields)


def matrix(episodes):
    return np.column_stack(list(flat(episodes).values()))


def dict_of_lists(episodes):
    steps = list(map(with_final_observations, episodes))
    return {name: [each[name] for each in steps] for name in steps[0]}


TREES = {
    "flat": flat,
    "wrapped in a group": lambda episodes: {"log": flat(episodes), "seed": 3},
    "groups": lambda episodes: {f"traj_{n}": e.steps() for n, e in enumerate(episodes)},
    "groups, T+1": lambda eps: {str(n): with_final_observations(e) for n, e in enumerate(eps)},
    "step,env": step_env,
    "env,step": env_step,
    "padded": padded,
    "robomimic": robomimic,
    "Diffusion Policy": diffusion_policy,
    "Tianshou": tianshou,
    "Tianshou, wrapped": partial(tianshou, spare=0, shift=7),
    "Tianshou, vector": tianshou_vector,
    "Stable-Baselines3": stable_baselines,
    "Stable-Baselines3, wrapped": partial(stable_baselines, spare=0, shift=5),
    "TorchRL": torchrl,
    "TorchRL, batched": partial(torchrl, arrange=env_step),
}
LISTS = {
    "episode dicts": lambda episodes: [episode.steps() for episode in episodes],
    "splits of episode dicts": lambda episodes: {
        "train": [episode.steps() for episode in episodes[:4]],
        "test": [episode.steps() for episode in episodes[4:]],
    },
    "episode dicts, T+1": lambda episodes: list(map(with_final_observations, episodes)),
    "episode tuples": lambda episodes: [tuple(episode.steps().values()) for episode in episodes],
    "dict of lists": dict_of_lists,
    "step dicts": step_dicts,
    "step tuples": step_tuples,
    "lists of step dicts": lambda episodes: [step_dicts([episode]) for episode in episodes],
    "lists of step tuples": lambda episodes: [step_tuples([episode]) for episode in episodes],
    "tuple of arrays": lambda episodes: tuple(flat(episodes).values()),
}
ARRAYS = {"structured": structured, "matrix": matrix}
LAYOUTS = TREES | LISTS | ARRAYS

MATRIX_NAMES = (
    *("obs_0", "obs_1", "obs_2", "action_0", "action_1", "reward"),
    *("next_obs_0", "next_obs_1", "next_obs_2", "terminated", "truncated"),
)
OPTIONS = {
    name: {"names": "obs,action,reward,next_obs,terminated,truncated"}
    for name in LISTS
    if "tuple" in name
} | {"matrix": {"names": MATRIX_NAMES}}


def by_path(tree, prefix=""):
    for name, member in tree.items():
        if isinstance(member, Mapping):
            yield from by_path(member, f"{prefix}{name}/")
        else:
            yield prefix + name, member


def write_npz(tree, folder):
    arrays = dict(by_path(tree)) if isinstance(tree, Mapping) else {"arr_0": tree}
    np.savez_compressed(folder / "log.npz", **arrays)
    return folder / "log.npz"


def write_npy_folder(tree, folder):
    for name, array in by_path(tree):
        (folder / "log" / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(folder / "log" / f"{name}.npy", array)
    return folder / "log"


def write_npy(tree, folder):
    if not isinstance(tree, np.ndarray):
        tree, held = np.empty((), object), tree
        tree[()] = held
    np.save(folder / "log.npy", tree)
    return folder / "log.npy"


def write_hdf5(tree, folder):
    import h5py

    def fill(group, members):
        for name, member in members.items():
            if isinstance(member, Mapping):
                fill(group.create_group(name), member)
            else:
                (group if np.ndim(member) else group.attrs)[name] = member

    with h5py.File(folder / "log.h5", "w") as root:
        fill(root, tree if isinstance(tree, Mapping) else {"steps": tree})
    return folder / "log.h5"


def write_zarr(tree, folder, version=2, **options):
    import zarr

    root = zarr.open_group(folder / "log.zarr", mode="w", zarr_format=version)
    for name, array in by_path(tree):
        if np.ndim(array):
            root.create_array(name, data=array, chunks=(20, *array.shape[1:]), **options)
        else:
            root.attrs[name] = array
    return folder / "log.zarr"


def write_zipped_zarr(tree, folder):
    write_zarr(tree, folder)
    return folder / shutil.make_archive(folder / "log.zarr", "zip", folder, "log.zarr")


def write_pickle(tree, folder, protocol=5, compress=bytes):
    (folder / "log.pkl").write_bytes(compress(pickle.dumps(tree, protocol)))
    return folder / "log.pkl"


def as_tensors(tree):
    import torch

    if isinstance(tree, Mapping):
        return {name: as_tensors(member) for name, member in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(map(as_tensors, tree))
    is_numeric = isinstance(tree, np.ndarray | np.generic) and not tree.dtype.names
    return torch.as_tensor(tree) if is_numeric else tree


def write_torch(tree, folder, is_zip=True):
    import torch

    torch.save(as_tensors(tree), folder / "log.pt", _use_new_zipfile_serialization=is_zip)
    return folder / "log.pt"


CONTAINERS = {
    "memory": lambda tree, folder: tree,
    "NPZ": write_npz,
    "npy folder": write_npy_folder,
    "npy": write_npy,
    "HDF5": write_hdf5,
    "zarr 2": write_zarr,
    "zarr 3": partial(write_zarr, version=3),
    "zipped zarr": write_zipped_zarr,
    "pickle": write_pickle,
    "gzipped pickle": partial(write_pickle, protocol=2, compress=gzip.compress),
    "pickled tensors": lambda tree, folder: write_pickle(as_tensors(tree), folder, protocol=4),
    "torch": write_torch,
    "legacy torch": partial(write_torch, is_zip=False),
}


def can_hold(container, layout):
    if container == "npy folder" and "Tianshou" in layout:
        return False  # in a folder, names such as `_meta` are hidden
    if layout in TREES or (layout, container) == ("dict of lists", "memory"):
        return True
    holds_anything = container == "npy" or "pickle" in container or "torch" in container
    return holds_anything or (layout in ARRAYS and container in ("NPZ", "HDF5"))


def write_xlsx(path, **sheets):
    """Each sheet is a list of rows."""
    import openpyxl

    book = openpyxl.Workbook(write_only=True)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def sheet_rows(episodes):
    return [MATRIX_NAMES, *matrix(episodes).tolist()]


def _varint(number):
    number &= (1 << 64) - 1
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, content):
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _feature(values):
    """Encoded here, so that the reader's description of the message is not taken on trust."""
    if isinstance(values, list) and values and isinstance(values[0], bytes):
        return _field(1, b"".join(_field(1, value) for value in values))
    values = np.ravel(values)
    if values.dtype.kind == "f":
        return _field(2, _field(1, values.astype("<f4").tobytes()))
    return _field(3, _field(1, b"".join(_varint(int(value)) for value in values)))


def write_examples(path, records):
    """A TFRecord file. Each record maps keys to numbers, or to a list of bytes."""
    import google_crc32c

    def checked(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % (1 << 32))

    with path.open("wb") as file:
        for record in records:
            entries = (_field(1, k.encode()) + _field(2, _feature(v)) for k, v in record.items())
            example = _field(1, b"".join(_field(1, entry) for entry in entries))
            file.write(checked(struct.pack("<Q", len(example))) + checked(example))
    return path


def tensor_feature(dtype, *shape, encoding="none"):
    sides = {"dimensions": list(map(str, shape))} if shape else {}
    return {"tensor": {"shape": sides, "dtype": dtype, "encoding": encoding}}


def dict_feature(**features):
    return {"featuresDict": {"features": features}}


def write_tfds(folder, records, **step_features):
    steps = {"sequence": {"feature": dict_feature(**step_features), "length": "-1"}}
    (folder / "features.json").write_text(json.dumps(dict_feature(steps=steps)))
    (folder / "dataset_info.json").write_text("{}")
    write_examples(folder / "log-train.tfrecord-00000-of-00001", records)
    return folder


def write_rlds(episodes, folder):
    """The last row of an episode has its final observation, and an action and reward of 0."""

    def record(episode):
        rows = np.arange(len(episode.obs))
        return {
            "steps/observation": episode.obs,
            "steps/action": _in_slots(episode.actions, len(rows)),
            "steps/reward": _in_slots(episode.rewards, len(rows)),
            "steps/is_first": rows == 0,
            "steps/is_last": rows == rows[-1],
            "steps/is_terminal": (rows == rows[-1]) & episode.terminated,
        }

    return write_tfds(
        folder,
        map(record, episodes),
        observation=tensor_feature("float32", 3),
        action=tensor_feature("float32", 2),
        reward=tensor_feature("float32"),
        **dict.fromkeys(("is_first", "is_last", "is_terminal"), tensor_feature("bool")),
    )
