"""The speed benchmark's chart and MLflow run."""

import statistics
from collections.abc import Sequence

from benchmarks.support.reporting import WORK, Result, Target, machine
from offbeat.tracking.tracker import prepare_environment

_NAMES = {"no-kernels": "offbeat, no C compiler", "jax": "JAX", "rllib": "RLlib"}
_NAMES |= {"torchrl": "TorchRL", "td3bc": "TD3+BC", "sweep": "A sweep of IQL, all members"}
_NAMES |= {"busy": "IQL beside a busy process", "images": "CQL on images"}


def publish(runs: Sequence[Result], targets: Sequence[Target]) -> None:
    rates: dict[str, dict[str, list[float]]] = {}
    for run in (each for each in runs if "updates_per_second" in each):
        library, algo = run["case"].split("/")
        rates.setdefault(algo, {}).setdefault(library, []).append(run["updates_per_second"])
    _draw(rates)
    prepare_environment()
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{WORK / 'mlflow.db'}")
    found = client.get_experiment_by_name("speed")
    experiment = (
        found.experiment_id if found else client.create_experiment("speed", str(WORK / "mlruns"))
    )
    run_id = client.create_run(experiment, tags={"machine": machine()}).info.run_id
    for algo, libraries in rates.items():
        for library, values in libraries.items():
            client.log_metric(run_id, f"{algo}/{library}", statistics.median(values))
    client.log_text(run_id, "\n".join(map(str, targets)), "targets.txt")
    for name in ("speed.png", "speed.json"):
        client.log_artifact(run_id, str(WORK / name))
    client.set_terminated(run_id)


def _draw(rates: dict[str, dict[str, list[float]]]) -> None:
    from matplotlib.figure import Figure

    heights = [len(libraries) + 1 for libraries in rates.values()]
    figure = Figure((7, 0.33 * sum(heights) + 0.8), layout="constrained")
    rows = figure.subplots(len(rates), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (algo, libraries) in zip(rows, rates.items(), strict=True):
        for library in sorted(libraries, key=lambda each: -statistics.median(libraries[each])):
            values = libraries[library]
            name, middle = _NAMES.get(library, library), statistics.median(values)
            spread = [[middle - min(values)], [max(values) - middle]]
            colour = "#2563eb" if name.startswith("offbeat") else "#94a3b8"
            axes.bar_label(axes.barh(name, middle, xerr=spread, color=colour), [f" {middle:,.1f}"])
        axes.set_title(_NAMES.get(algo, algo.upper()), loc="left")
        axes.invert_yaxis()
        axes.margins(x=0.15)
    figure.suptitle(f"Updates a second (median and range), {machine()}", fontsize=10)
    figure.savefig(WORK / "speed.png")
