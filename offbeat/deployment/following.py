"""Keeping a server on whichever version a registered model's alias names."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

from offbeat.deployment.requests import Responder
from offbeat.policy.policy import Policy, load_policy
from offbeat.tracking.registry import ModelName, Registry, name_of

logger = logging.getLogger(__name__)

_LONGEST_PAUSE_SECONDS = 10  # after failures


class Switch(Protocol):
    def switch(self, responder: Responder) -> None: ...
    def note_stale(self, is_stale: bool) -> None: ...


class Champion:
    """`responder_for` takes a policy and its version."""

    def __init__(self, model: str, responder_for: Callable[[Policy, str], Responder]) -> None:
        self._model, self._responder_for = ModelName.parse(model), responder_for
        self._registry = Registry()
        self._load(self._registry.version(self._model))
        self._served = self.responder

    @contextmanager
    def followed(self, server: Switch, seconds: float) -> Iterator[None]:
        ended = threading.Event()
        if self._model.alias:
            threading.Thread(
                target=self._follow, args=[server, seconds, ended], daemon=True
            ).start()
        try:
            yield
        finally:
            ended.set()

    def _follow(self, server: Switch, seconds: float, ended: threading.Event) -> None:
        pause, cause = seconds, ""
        while not ended.wait(pause):
            try:
                version = self._registry.version(self._model)
                if (version.version, version.source) != self._loaded:
                    self._load(version)
                    logger.info("Now serving %s.", name_of(version))
                if self._served is not self.responder:
                    server.switch(self.responder)
                    self._served = self.responder
                if cause:
                    server.note_stale(False)
                pause, cause = seconds, ""
            except Exception as error:  # whatever it is, the policy in hand goes on answering
                if str(error) != cause and not ended.is_set():
                    logger.warning("Still serving version %s. %s", self._served.version, error)
                pause, cause = max(min(2 * pause, _LONGEST_PAUSE_SECONDS), seconds), str(error)
                server.note_stale(True)

    def _load(self, version: Any) -> None:
        with TemporaryDirectory(prefix="offbeat-model-") as folder:
            self._registry.download(version, Path(folder), with_records=False)
            self.responder = self._responder_for(load_policy(folder), str(version.version))
        self._loaded = version.version, version.source
