"""A model registry in a folder, with policies that were never trained."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from offbeat import Policy
from offbeat.tracking.tracker import prepare_environment


def registered(folder: Path, name: str, policies: Sequence[Policy]) -> tuple[Any, str]:
    """A client and the store's URI. The policies are the versions from 1 on."""
    prepare_environment()
    from offbeat.tracking.sinks.mlflow_client import client_for, experiment_id
    from offbeat.tracking.sinks.mlflow_model import log_policy, register

    client = client_for(store := f"sqlite:///{folder / 'mlflow.db'}")
    for number, policy in enumerate(policies):
        policy.save(own := folder / f"{name}-{number}")
        run = client.create_run(experiment_id(client, store, None))
        register(client, name, log_policy(client, run, own, 0), run.info.run_id)
    client.set_registered_model_alias(name, "champion", "1")
    return client, store
