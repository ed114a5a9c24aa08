"""offbeat evaluate, select and promote"""

import sys
from collections.abc import Iterator
from shlex import quote
from typing import Any

import click
from click import option

from offbeat.cli import options
from offbeat.cli.options import COUNT, SEED, show, take_data_options
from offbeat.errors import InputError

NOT_BETTER = 3  # the exit status, when only `better` will do

_STEPS = "Steps that count.  [default: the env's limit, or what the log shows]"
_POLICIES = (
    "A POLICY is a run, a checkpoint, models:/NAME@ALIAS, models:/NAME/VERSION, uniform, "
    "always:ACTION, rule:SQL or python:MODULE:FUNCTION."
)
_QUESTIONS = {
    "against": option("--against", metavar="POLICY", help="Compare with it, and not with the log."),
    "by": option(
        "--by", multiple=True, metavar="COLUMN", help="Judge each of its subgroups too. Repeats."
    ),
    "outcome": option(
        "--outcome", multiple=True, metavar="COLUMN", help="Estimate its change too. Repeats."
    ),
    "guard": option(
        "--guard",
        multiple=True,
        metavar="RULE",
        help="A limit on a column's change, such as 'COLUMN<=+0.05'. Repeats.",
    ),
    "assume": option(
        "--assume",
        multiple=True,
        metavar="CHECK",
        help="Take on trust what this check tests, such as drift. Repeats.",
    ),
    "hidden_odds": option(
        "--hidden-odds",
        type=click.FloatRange(min=1),
        metavar="L",
        help="Allow for a hidden cause that changes an action's odds L-fold.  [default: 1]",
    ),
    "explore": option(
        "--explore",
        type=click.FloatRange(0, 1),
        metavar="SHARE",
        help="Judge the policy with this share of random decisions.",
    ),
    "report": option(
        "--report",
        type=click.Path(dir_okay=False, writable=True),
        metavar="FILE",
        help="Write the verdict to this HTML page.",
    ),
    "require_better": options.switch(
        "--require-better", "Exit with 3 unless the verdict is `better` and every guard holds."
    ),
}
_MEASURING = (
    option("--gamma", type=click.FloatRange(0, 1), metavar="G", help="Discount.  [default: 1]"),
    option("--horizon", type=COUNT, metavar="H", help=_STEPS),
    option("--sample", is_flag=True, help="Sample actions, and do not take the likeliest."),
    option("--seed", type=SEED, metavar="S", help="In an env, episode i starts from S + i."),
    option("--fqe-updates", type=COUNT, metavar="N", help="[default: 500, and 15 for each step]"),
    option("--device", type=click.Choice(["cpu", "cuda"]), help="For the models that judge."),
    options.engine_option,
    options.data_options,
    options.json_option,
)
_judging_options = options.together(*_QUESTIONS.values(), *_MEASURING)


@click.command(epilog=_POLICIES)
@click.argument("run", metavar="POLICY")
@option("--env", metavar="ID", help="Run in this Gymnasium environment.")
@option("--episodes", type=COUNT, metavar="N", help="In the environment.  [default: 10]")
@option("--data", multiple=True, metavar="DATA", help="Estimate from this log instead.")
@_judging_options
def evaluate(run: str, env: str | None, data: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Score POLICY in an environment, or judge it on a log.

    With --data, --env only adds bounds and a time limit.
    """
    reading = take_data_options(flags)
    settings = _given(flags)
    if not data and (asked := [name for name in _QUESTIONS if name in settings]):
        flag = f"--{asked[0].replace('_', '-')}"
        raise InputError(f"{flag} goes with --data DATA, since only a log gives a verdict.")
    if not (env or data):
        raise InputError("Say where to score the policy: --env ID or --data DATA.")
    if data:
        if "episodes" in settings:
            raise InputError("--episodes goes with an environment, and not with --data.")
        _select([run], data, as_json, env=env, **reading, **settings)
        return
    if reading or {"fqe_updates", "engine", "device"} & settings.keys():
        raise InputError("--device, --engine, data options and --fqe-updates go with --data.")

    from offbeat.evaluation.rollouts import evaluate_in_env

    scores = evaluate_in_env(run, str(env), **settings)
    kind = "return" if scores["gamma"] == 1 else f"return discounted by {scores['gamma']:g}"
    line = (
        f"Mean {kind} {scores['return_mean']:,.1f} over {scores['episodes']:,} episodes of {env} "
        f"(deviation {scores['return_std']:,.1f}, "
        f"from {scores['return_min']:,.1f} to {scores['return_max']:,.1f})."
    )
    show(scores, [line], as_json)


@click.command(epilog=_POLICIES)
@click.argument("runs", nargs=-1, required=True, metavar="POLICY...")
@option("--data", multiple=True, required=True, metavar="DATA", help="The log to judge on.")
@option("--env", metavar="ID", help="A Gymnasium id: adds action bounds and a time limit.")
@option("--checkpoints", is_flag=True, help="Rank each run's checkpoints too.")
@_judging_options
def select(runs: tuple[str, ...], data: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Rank policies or a sweep's members on a log, and judge the best of them.

    The verdict says whether it beats the logged policy, or the one that --against names.
    """
    reading = take_data_options(flags)
    _select(list(runs), data, as_json, **reading, **_given(flags))


@click.command()
@click.argument("run", required=False)
@option("--to", required=True, metavar="models:/NAME@ALIAS", help="The alias to move.")
@option("--if-better", is_flag=True, help="Only if it beats the champion on --data; else exit 3.")
@option("--data", multiple=True, metavar="DATA", help="The log to judge on.")
@option("--back", is_flag=True, help="Return to the version that the present one replaced.")
@option(
    "--risk",
    type=float,
    metavar="P",
    help="Of ever replacing a champion by one that is no better.  [default: 0.025]",
)
@option("--env", metavar="ID", help="A Gymnasium id: adds action bounds and a time limit.")
@options.together(
    *(each for name, each in _QUESTIONS.items() if name not in ("against", "require_better")),
    *_MEASURING,
)
def promote(run: str | None, to: str, back: bool, as_json: bool, **flags: Any) -> None:
    """Register RUN's policy in MLflow, and make it the champion that an alias names.

    RUN may also be an earlier version, as models:/NAME/VERSION.
    """
    reading = take_data_options(flags)
    asked = reading | {name: value for name, value in _given(flags).items() if value is not False}
    if back == bool(run) or (back and asked):
        raise InputError("Name the RUN to promote, or pass --back with nothing but --to.")

    from offbeat.workflows import promotion

    result = promotion.promote(run, to, **asked) if run else promotion.go_back(to)
    show(result, _promotion_lines(result), as_json)
    if not result["promoted"]:
        sys.exit(NOT_BETTER)


def _promotion_lines(result: dict[str, Any]) -> Iterator[str]:
    to, version, previous = result["to"], result["version"], result["previous"]
    if "verdict" in result:
        yield from outcome_lines(result)
        rival = "this champion" if previous else "the logged policy"
        yield (
            f"\nThis is test {result['test']} against {rival}, so the gain's interval is a "
            f"{100 * result['level']:.6g}% one."
        )
    if not result["promoted"]:
        yield f"Not promoted: {to} " + (
            f"stays at version {version}." if version else "is not set."
        )
    elif not result["moved"]:
        yield f"{to} is this policy already, as version {version}."
    else:
        yield f"{to} is now version {version}" + (f", in place of {previous}." if previous else ".")
        if previous and not result.get("back"):
            yield f"To go back: offbeat promote --back --to {quote(to)}"


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in flags.items() if value not in (None, ())}
    return {name: list(v) if isinstance(v, tuple) else v for name, v in given.items()}


def _select(runs: list[str], data: tuple[str, ...], as_json: bool, **settings: Any) -> None:
    from offbeat.workflows import selection

    require_better = settings.pop("require_better", False)
    outcome = selection.select(runs, list(data), **settings)
    show(outcome, outcome_lines(outcome), as_json)
    if require_better and len(outcome["ranking"]) > 1 and "against" not in settings:
        note = "The verdict is against the logged policy. To compare two policies, use --against."
        click.echo(note, err=True)
    if require_better and not outcome.get("accepted", outcome["verdict"] == "better"):
        sys.exit(NOT_BETTER)


def outcome_lines(outcome: dict[str, Any]) -> Iterator[str]:
    from offbeat.tracking.summary import Summary
    from offbeat.tracking.terminal import verdict_lines

    return verdict_lines(Summary(outcome))
