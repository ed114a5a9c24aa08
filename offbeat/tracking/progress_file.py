"""progress.txt: tab-separated, a row an iteration."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any


class ProgressFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._columns: list[str] = []

    def append(self, result: Mapping[str, float]) -> None:
        row = {
            name: int(v) if isinstance(v, int) else f"{float(v):.9g}" for name, v in result.items()
        }
        if new := [name for name in row if name not in self._columns]:
            self._columns += new
            self._rewrite([*self.rows(), row])
            return
        with self.path.open("a", newline="", encoding="utf-8") as file:
            self._writer(file).writerow(row)

    def rewind(self, last: int, by: str = "iteration") -> None:
        """Forget what came after `last`, since it is going to be done again."""
        kept = [row for row in self.rows() if int(row[by]) <= last]
        self._columns = list(kept[0]) if kept else []
        if kept:
            self._rewrite(kept)
        else:
            self.path.unlink(missing_ok=True)

    def rows(self) -> list[dict[str, str]]:
        """Without a last line that a kill has cut short, or that is still being written."""
        try:
            text = self.path.read_text("utf-8")
        except FileNotFoundError:
            return []
        return list(csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1]), delimiter="\t"))

    def numbers(self) -> list[dict[str, float]]:
        return [{name: float(cell) for name, cell in row.items() if cell} for row in self.rows()]

    def _rewrite(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """A metric that first appears late gets a column, left empty in the earlier rows."""
        draft = self.path.with_name(f".{self.path.name}.partial")
        with draft.open("w", newline="", encoding="utf-8") as file:
            writer = self._writer(file)
            writer.writeheader()
            writer.writerows(rows)
        draft.replace(self.path)

    def _writer(self, file: Any) -> csv.DictWriter:
        return csv.DictWriter(file, self._columns, delimiter="\t", lineterminator="\n")
