"""ReBRAC and TD3+BC beside d3rlpy's, number by number, from the same weights and batches.

    python -m benchmarks.hard.one_update [--updates N]

The batches are Hopper's. The target action has no noise, since the two draw it differently, and
only rows with a next action are used. ReBRAC is compared twice: as d3rlpy has it, and with the
scale and shift of d3rlpy's layer normalisation held still, since offbeat's has none.
"""

from itertools import islice

import click
import numpy as np

from benchmarks.peers import run_peer
from benchmarks.support.jobs import scratch
from benchmarks.support.reporting import Result, Target, benchmark_command, conclude, show
from benchmarks.support.tasks import TASKS
from offbeat import OfflineData, OfflinePreLearner, TorchLearner
from offbeat.algos import ALGORITHMS, ReBRAC
from offbeat.algos.registry import to_settings

CASES = (("td3bc", False), ("rebrac", True), ("rebrac", False))
ROUNDING = 1e-4


def compared(name: str, plain_norm: bool, batches: list[dict], spec: object) -> Result:
    algorithm = ALGORITHMS[name](hidden=(256, 256), target_noise=0, actor_schedule="constant")
    learner = TorchLearner(algorithm, spec, backend="eager")
    arrays = learner.get_state().tensors
    ours = [learner.update_from_iterator([batch], 1) for batch in batches]
    arrays |= {f"after/{key}": each for key, each in learner.get_state().tensors.items()}
    arrays |= {key: np.stack([batch[key] for batch in batches]) for key in batches[0]}
    with scratch() as folder:
        np.savez(folder / "arrays.npz", **arrays)
        task = {"algo": to_settings(algorithm), "arrays": folder / "arrays.npz"}
        theirs, _ = run_peer("d3rlpy", task | {"plain_norm": plain_norm}, "update")
    first = theirs["losses"][0]
    return {
        "case": name + ", plain norm" * plain_norm,
        "critic": ours[0]["critic_loss"],
        "their_critic": first["critic_loss"] / 2,  # it sums over the two critics
        "actor": ours[0]["actor_loss"],
        "their_actor": first["actor_loss"],
        **{f"gap/{network}": gap for network, gap in theirs["gaps"].items()},
    }


@benchmark_command(__doc__)
@click.option("--updates", default=1)
def main(updates: int) -> None:
    data = OfflineData(TASKS["hopper"].log(), engine="local")
    [stream] = data.sample(300, prelearner=OfflinePreLearner.for_algorithm(ReBRAC(), data.spec))
    batches = [
        {name: values[batch["has_next_action"] > 0][:256] for name, values in batch.items()}
        for batch in islice(stream, updates)
    ]
    runs = [compared(*case, batches, data.spec) for case in CASES]
    columns = {
        "case": ("Algorithm", ""),
        "critic": ("Our critic loss", ".7f"),
        "their_critic": ("d3rlpy's", ".7f"),
        "actor": ("Our actor loss", ".7f"),
        "their_actor": ("d3rlpy's", ".7f"),
    }
    networks = ("critics", "actor", "target_critics", "target_actor")
    show(runs, columns | {f"gap/{name}": (f"Largest gap: {name}", ".1e") for name in networks})
    gaps = [
        abs(run[key] / run[f"their_{key}"] - 1) for run in runs[:2] for key in ("critic", "actor")
    ]
    conclude("one-update", runs, [Target("relative gap in a loss", max(gaps), high=ROUNDING)])


if __name__ == "__main__":
    main()
