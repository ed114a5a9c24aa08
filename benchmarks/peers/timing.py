"""The clock that every peer's script keeps."""

import json
import time


def report_rate(update, seconds, warm_up, times=()):
    """`update` returns the number of updates that it did, once they are complete.

    If it does many, it may note the time of the first in `times`.
    """
    done = update()
    first = times[0] if times else time.time()
    while done < warm_up:
        done += update()
    done, started = 0, time.perf_counter()
    while time.perf_counter() - started < seconds:
        done += update()
    rate = done / (time.perf_counter() - started)
    return {"first_update_at": first, "updates_per_second": rate}


def finish(result):
    print(json.dumps(result), flush=True)
