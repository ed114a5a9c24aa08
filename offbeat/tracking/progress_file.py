"""progress.txt: tab-separated, a row an iteration."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any


class ProgressFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._columns: list[str] = []

    def append(self, result: Mapping[str, float]) -> None:
        row = {name: f"{v:.9g}" if isinstance(v, float) else v for name, v in result.items()}
        if new := [name for name in row if name not in self._columns]:
            self._columns += new
            self._rewrite([*self.rows(), row])
            return
        with self.path.open("a", newline="", encoding="utf-8") as file:
            self._writer(file).writerow(row)

    def rewind(self, iteration: int) -> None:
        """Forget what came after this iteration, since it is going to be done again."""
        rows = self.rows()
        # A kill may have cut the last row short, which leaves None in it.
        kept = [r for r in rows if None not in r.values() and int(r["iteration"]) <= iteration]
        self._columns = list(kept[0]) if kept else []
        if kept:
            self._rewrite(kept)
        else:
            self.path.unlink(missing_ok=True)

    def rows(self) -> list[dict[str, str]]:
        if not self.path.exists():
            return []
        with self.path.open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file, delimiter="\t"))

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
