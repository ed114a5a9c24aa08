"""What Minari's storages share. Metadata is parsed here, as Minari may import the environment."""

import json
import os
import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow.fs as pafs

from offbeat.datasets.readers.base import Declared, SourceFile
from offbeat.datasets.readers.episodes import discrete_fields, finite_bounds

STORED_AS = {
    "obs": "observations",
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminations",
    "truncated": "truncations",
}
METADATA = "metadata.json"
METADATA_BYTES = 64 << 20  # an image space lists both bounds of every pixel
_DATASET_ID = re.compile(r"([-\w]+/)*[-\w.]+-v\d+")

Space = Mapping[str, Any]  # as Minari serialises it; empty if unknown


@dataclass(frozen=True)
class Metadata:
    spaces: Mapping[str, Space]  # by role
    time_limit: int | None

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> "Metadata":
        def entry(name: str) -> Mapping[str, Any]:
            value = fields.get(name)
            return (json.loads(value) if isinstance(value, str | bytes) else value) or {}

        limit = entry("env_spec").get("max_episode_steps")
        spaces = {"obs": entry("observation_space"), "action": entry("action_space")}
        return cls(spaces, int(limit) if limit else None)

    def declared(self, rules: int = 2) -> Declared:
        discrete = tuple(discrete_fields(self.spaces["obs"], "type", "subspaces"))
        options = {"categorical": discrete} if discrete and rules > 1 else {}
        declared = Declared(time_limit=self.time_limit, layout="Minari", options=options)
        space = self.spaces["action"]
        if space.get("type") == "Discrete":
            return replace(declared, action_space="discrete")
        if space.get("type") == "Box" and space["dtype"].startswith("float"):
            bounds = finite_bounds(space["low"], space["high"])
            return replace(declared, action_space="continuous", action_bounds=bounds)
        return declared


def load_metadata(filesystem: pafs.FileSystem, folder: str) -> Metadata | None:
    """The metadata in a dataset's `data` folder, if the file is there."""
    path = posixpath.join(folder, METADATA)
    try:
        with filesystem.open_input_file(path) as source:
            if source.size() > METADATA_BYTES:
                raise ValueError(f"it is over {METADATA_BYTES >> 20} MiB")
            return Metadata.parse(json.loads(source.read()))
    except FileNotFoundError:
        return None
    except (ValueError, AttributeError) as error:
        raise ValueError(f"the dataset's {METADATA} is damaged: {error}") from error


def sidecars(folders: Collection[str], files: Sequence[SourceFile]) -> list[SourceFile]:
    """The metadata files of the given data folders, and of the namespaces around them."""
    if not folders:
        return []
    paths = {posixpath.join(folder, METADATA) for folder in folders}
    return [f for f in files if f.path in paths or f.path.endswith("namespace_metadata.json")]


def subspaces(space: Space) -> dict[str, Space]:
    """The members of a Dict or Tuple space in order, a tuple's being named "0", "1"..."""
    members = space.get("subspaces", {})
    return members if isinstance(members, dict) else {str(i): m for i, m in enumerate(members)}


def local_dataset(dataset_id: str) -> Path | None:
    """The folder of a downloaded dataset such as `D4RL/door/human-v2`."""
    if not _DATASET_ID.fullmatch(dataset_id):
        return None
    root = Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()
    return root / dataset_id if (root / dataset_id / "data").is_dir() else None
