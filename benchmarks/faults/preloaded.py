"""What the children would spend most of their time on importing."""

from importlib import import_module

from offbeat.tracking.tracker import prepare_environment

prepare_environment()
for name in (
    *(
        "offbeat.workflows.promotion",
        "offbeat.datasets.pruning",
        "offbeat.tracking.sinks.mlflow_run",
    ),
    *("mlflow.store.tracking.sqlalchemy_store", "mlflow.store.model_registry.sqlalchemy_store"),
):
    import_module(name)
