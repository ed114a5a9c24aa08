"""Simulated worlds whose true values are known, for `benchmarks.verdicts` and for tests.

`WORLDS[name].log(seed)` is a log, `.value(policy)` the true return of anything with `act`, and
`.logged_value()` that of the logging policy. `.policy` is the fixed policy to judge, or None if one
is to be trained with `.algo`. `dataclasses.replace(world, rows=500)` resizes a one-step world, and
`episodes=` does the same for the others.
"""

from benchmarks.worlds import confounding, controls, dependence, drift, ends, outcomes, support

WORLDS = {
    name: world
    for kind in (confounding, support, dependence, drift, ends, outcomes, controls)
    for name, world in kind.WORLDS.items()
}
