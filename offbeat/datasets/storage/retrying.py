"""Requests to an object store, which is slow to answer each and now and then refuses a while."""

import random
import re
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

PAUSES = (1, 2, 4, 8, 16, 32)  # seconds, after Arrow's own quick tries have failed
_REQUESTS_AT_ONCE = 24  # Arrow's S3 client keeps 25 connections
# Arrow raises a plain OSError, and names the cause only in its text. A host that cannot be found or
# reached at all, which curl numbers 6 and 7, is most likely mistyped.
_PASSING = re.compile(
    r"AWS Error (SLOW_DOWN|THROTTLING|INTERNAL_FAILURE|SERVICE_UNAVAILABLE|REQUEST_TIMEOUT"
    r"|NETWORK_CONNECTION(?!.*curlCode: [67],)|UNKNOWN \(HTTP status (429|5\d\d)\))"
)


def patiently(request: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a request that can safely be made twice."""

    @wraps(request)
    def repeated(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        for pause in PAUSES:
            try:
                return request(*arguments, **options)
            except OSError as error:
                if not _PASSING.search(str(error)):
                    raise
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1))  # readers come back apart
        return request(*arguments, **options)

    return repeated


def side_by_side(request: Callable[..., Result], *arguments: Iterable[Any]) -> list[Result]:
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
        return list(threads.map(request, *arguments))
