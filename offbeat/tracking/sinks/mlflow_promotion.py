"""A promotion, granted or not, as an MLflow run of its own."""

import json
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from offbeat.tracking.html.report import write_verdict
from offbeat.tracking.run_files import PROMOTION_FORMAT
from offbeat.tracking.sinks.mlflow_client import Metric, as_key, as_tags, experiment_id
from offbeat.tracking.sinks.mlflow_verdict import verdict_metrics, verdict_tags


class Record:
    """Creating one writes the evidence. The run stays RUNNING until the alias is settled."""

    def __init__(
        self, client: Any, store: str, experiment: str | None, result: dict[str, Any]
    ) -> None:
        run = client.create_run(
            experiment_id(client, store, experiment), run_name=f"promote {result['to']}"
        )
        self._client, self.run_id = client, str(run.info.run_id)
        keys = ("to", "challenger", "previous", "version", "promoted", "back", "test", "level")
        words = {key: result.get(key) for key in keys} | result["lineage"]
        words["trained_on"] = json.dumps(words["trained_on"])
        tags = {f"promotion.{key}": str(text) for key, text in words.items() if text is not None}
        points, now = [], int(1000 * time.time())
        with TemporaryDirectory() as scratch:
            document = json.dumps(PROMOTION_FORMAT.header() | result, indent=2)
            Path(scratch, "promotion.json").write_text(document)
            if "verdict" in result:
                tags |= verdict_tags(result)
                figures = verdict_metrics(result).items()
                points = [Metric(as_key(name), value, now, 0) for name, value in figures]
                write_verdict(result, Path(scratch, "verdict.html"))
            client.log_batch(self.run_id, metrics=points, tags=as_tags(tags))
            client.log_artifacts(self.run_id, scratch)

    def close(self) -> None:
        self._client.set_terminated(self.run_id)
