"""offbeat evaluate"""

from typing import Any

import click

from offbeat.cli.options import COUNT, SEED, json_option, print_json


@click.command()
@click.argument("run")
@click.option("--env", required=True, metavar="ID", help="The Gymnasium environment to run in.")
@click.option("--episodes", type=COUNT, metavar="N", default=10, help="[default: 10]")
@click.option("--seed", type=SEED, metavar="S", default=0, help="Episode i starts from seed S + i.")
@click.option(
    "--gamma", type=click.FloatRange(0, 1), metavar="G", default=1.0, help="Discount.  [default: 1]"
)
@click.option("--horizon", type=COUNT, metavar="H", help="Steps an episode.  [default: the env's]")
@click.option("--sample", is_flag=True, help="Sample actions, and do not take the likeliest.")
@json_option
def evaluate(run: str, env: str, as_json: bool, **settings: Any) -> None:
    """Score the policy of RUN in an environment."""
    from offbeat.evaluation.rollouts import evaluate_in_env
    from offbeat.policy.storage import load_policy

    scores = evaluate_in_env(load_policy(run), env, **settings)
    if as_json:
        print_json(scores)
        return
    kind = "return" if scores["gamma"] == 1 else f"return discounted by {scores['gamma']:g}"
    click.echo(
        f"Mean {kind} {scores['return_mean']:,.1f} over {scores['episodes']:,} episodes of {env} "
        f"(deviation {scores['return_std']:,.1f}, "
        f"from {scores['return_min']:,.1f} to {scores['return_max']:,.1f})."
    )
