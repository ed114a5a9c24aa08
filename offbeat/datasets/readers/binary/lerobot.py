"""The folders of LeRobot's data sets, in which only `data/` holds steps."""

import json
import re
from collections.abc import Sequence

from offbeat.datasets.readers.base import Declared, SourceFile, reported_as
from offbeat.datasets.readers.binary.parquet import ParquetReader
from offbeat.errors import listing

_INFO = "meta/info.json"
_INFO_BYTES = 16 << 20
_STEPS = re.compile(r"(.*/|)data/chunk-\d+/(episode_|file-)\d+\.parquet")


class LeRobotReader(ParquetReader):
    def recognises(self, file: SourceFile, head: bytes) -> bool:
        return super().recognises(file, head) and bool(_STEPS.fullmatch(file.path))

    def declared(self, file: SourceFile) -> Declared:
        path = _STEPS.sub(r"\1", file.path) + _INFO
        if not file.filesystem.get_file_info(path).is_file:
            return Declared()
        with (
            reported_as(f"{file.name}: its data set's {_INFO} cannot be read"),
            file.filesystem.open_input_file(path) as source,
        ):
            features = json.loads(source.read(min(source.size(), _INFO_BYTES))).get("features", {})
            videos = [name for name, stated in features.items() if stated.get("dtype") == "video"]
        warning = f"Video is not read, so a policy will not see {listing(videos)}."
        return Declared(warnings=(warning,) if videos else ())

    def sidecars(self, files: Sequence[SourceFile]) -> list[SourceFile]:
        paths = {file.path for file in files}
        roots = [path.removesuffix(_INFO) for path in paths if f"/{path}".endswith(f"/{_INFO}")]
        roots = [root for root in roots if any(path.startswith(f"{root}data/") for path in paths)]
        beside = tuple(f"{root}{name}/" for root in roots for name in ("meta", "videos", "images"))
        return [file for file in files if file.path.startswith(beside)]
