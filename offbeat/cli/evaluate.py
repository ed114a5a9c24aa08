"""offbeat evaluate and offbeat select"""

import sys
from collections.abc import Iterator
from typing import Any

import click
from click import option

from offbeat.cli import options
from offbeat.cli.options import COUNT, SEED, show, take_data_options
from offbeat.errors import InputError, printable

NOT_BETTER = 3  # the exit status, when only `better` will do

_STEPS = "Steps that count.  [default: the env's limit, or what the log shows]"
_judging_options = options.together(
    option("--gamma", type=click.FloatRange(0, 1), metavar="G", help="Discount.  [default: 1]"),
    option("--horizon", type=COUNT, metavar="H", help=_STEPS),
    option("--sample", is_flag=True, help="Sample actions, and do not take the likeliest."),
    option("--seed", type=SEED, metavar="S", help="In an env, episode i starts from S + i."),
    option("--fqe-updates", type=COUNT, metavar="N", help="[default: 500, and 15 for each step]"),
    options.engine_option,
    options.data_options,
    options.json_option,
)


@click.command()
@click.argument("run")
@option("--env", metavar="ID", help="Run in this Gymnasium environment.")
@option("--episodes", type=COUNT, metavar="N", help="In the environment.  [default: 10]")
@option("--data", multiple=True, metavar="DATA", help="Estimate from this log instead.")
@_judging_options
def evaluate(run: str, env: str | None, data: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Score the policy of RUN in an environment, or estimate its return from a log.

    With --data, RUN may be `uniform`, and --env only adds bounds and a time limit.
    """
    reading = take_data_options(flags)
    settings = {name: value for name, value in flags.items() if value is not None}
    if not (env or data):
        raise InputError("Say where to score the policy: --env ID or --data DATA.")
    if data:
        if "episodes" in settings:
            raise InputError("--episodes goes with an environment, and not with --data.")
        _select([run], data, as_json, env=env, **reading, **settings)
        return
    if reading or {"fqe_updates", "engine"} & settings.keys():
        raise InputError("--engine, data options and --fqe-updates go with --data.")

    from offbeat.evaluation.rollouts import evaluate_in_env
    from offbeat.policy.policy import load_policy

    scores = evaluate_in_env(load_policy(run), str(env), **settings)
    kind = "return" if scores["gamma"] == 1 else f"return discounted by {scores['gamma']:g}"
    line = (
        f"Mean {kind} {scores['return_mean']:,.1f} over {scores['episodes']:,} episodes of {env} "
        f"(deviation {scores['return_std']:,.1f}, "
        f"from {scores['return_min']:,.1f} to {scores['return_max']:,.1f})."
    )
    show(scores, [line], as_json)


@click.command()
@click.argument("runs", nargs=-1, required=True, metavar="RUN...")
@option("--data", multiple=True, required=True, metavar="DATA", help="The log to judge on.")
@option("--env", metavar="ID", help="A Gymnasium id: adds action bounds and a time limit.")
@option("--checkpoints", is_flag=True, help="Rank each run's checkpoints too.")
@option("--require-better", is_flag=True, help="Exit with 3 unless the verdict is `better`.")
@_judging_options
def select(
    runs: tuple[str, ...], data: tuple[str, ...], as_json: bool, require_better: bool, **flags: Any
) -> None:
    """Rank runs or a sweep's members on a log, and say whether the best beats the logged policy."""
    reading = take_data_options(flags)
    settings = {name: value for name, value in flags.items() if value is not None}
    if _select(list(runs), data, as_json, **reading, **settings) != "better" and require_better:
        sys.exit(NOT_BETTER)


def _select(runs: list[str], data: tuple[str, ...], as_json: bool, **settings: Any) -> str:
    from offbeat.workflows import selection

    outcome = selection.select(runs, list(data), **settings)
    show(outcome, outcome_lines(outcome), as_json)
    return str(outcome["verdict"])


def outcome_lines(outcome: dict[str, Any]) -> Iterator[str]:
    if len(outcome["ranking"]) > 1:
        yield "\nRanking on half of the episodes, by FQE less its fitting error:"
        for path, score in zip(outcome["ranking"], outcome["scores"], strict=True):
            shown = "diverged" if score is None else f"{score:.5g}"
            yield f"  {shown:>10}  {printable(path, 200)}"
    yield (
        f"\n{printable(outcome['policy'], 200)}: horizon {outcome['horizon']:,}, gamma "
        f"{outcome['gamma']:g}, {outcome['episodes']:,} episodes, 95% intervals"
    )
    for name, each in {"logged": outcome["logged"], **outcome["estimates"]}.items():
        yield f"  {name:<7}{each['value']:>11.5g}   {each['low']:.5g} to {each['high']:.5g}"
    for reason in dict.fromkeys(outcome["withheld"].values()):
        names = ", ".join(name for name, own in outcome["withheld"].items() if own == reason)
        yield f"  {names} withheld: {reason}"
    for name, value in outcome["diagnostics"].items():
        if value is not None:
            shown = value if isinstance(value, str) else f"{value:.4g}"
            yield f"  {name.replace('_', ' ')}: {shown}"
    yield f"\nVerdict: {outcome['verdict']}"
    yield from (f"  {reason}" for reason in outcome["reasons"])
