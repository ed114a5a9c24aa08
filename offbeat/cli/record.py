"""offbeat record"""

import click

from offbeat.cli.options import COUNT, SEED, json_option, print_json


@click.command()
@click.option("--env", required=True, metavar="ID", help="The Gymnasium environment to run in.")
@click.option(
    "--policy", metavar="RUN", help="The run whose policy acts.  [default: random actions]"
)
@click.option("--episodes", type=COUNT, metavar="N", required=True)
@click.option("--out", required=True, metavar="DATA", help="A new .parquet file, or a new folder.")
@click.option("--seed", type=SEED, metavar="S", default=0, help="Episode i starts from seed S + i.")
@click.option(
    "--sample", is_flag=True, help="Sample the policy's actions, and log their propensities."
)
@json_option
def record(
    env: str, policy: str | None, episodes: int, out: str, seed: int, sample: bool, as_json: bool
) -> None:
    """Record a log from an environment."""
    from offbeat.core.environments import EnvFacts
    from offbeat.evaluation import recording
    from offbeat.evaluation.rollouts import policy_controller
    from offbeat.policy.policy import NO_DENSITY, load_policy

    facts = EnvFacts.read(env)
    if policy is None:
        controller = recording.random_controller(facts, seed)
    else:
        loaded = load_policy(policy)
        controller = policy_controller(loaded, facts, sample=sample, seed=seed)
        if sample and loaded.noise:
            click.echo(f"Warning: propensities are left out: {NO_DENSITY}.", err=True)
    result = recording.record(facts, controller, out, episodes=episodes, seed=seed)
    if as_json:
        print_json(result)
        return
    click.echo(
        f"Recorded {episodes:,} episodes ({result['rows']:,} rows, "
        f"mean return {result['return_mean']:,.1f}) to {out}."
    )
