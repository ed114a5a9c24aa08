"""Whether a log's tasks run on Ray or in this process. docs/scaling.md explains the engines."""

from dataclasses import dataclass
from typing import Literal

EngineName = Literal["auto", "ray", "local"]

DEFAULT_MEMORY_BUDGET = 1 << 30
IN_PROCESS_BYTES = 64 << 20  # a smaller log is prepared before Ray could have started


@dataclass(frozen=True)
class Placement:
    """Answers for a log of `size` bytes. No result depends on the answer."""

    engine: EngineName = "auto"
    memory_budget: int = DEFAULT_MEMORY_BUDGET

    def streams_on_ray(self, size: int, learners: int = 1) -> bool:
        if self.engine == "auto":
            return learners > 1 or size > self.memory_budget
        return self.engine == "ray"

    def prepares_on_ray(self, size: int) -> bool:
        return size > IN_PROCESS_BYTES and self.streams_on_ray(size)


AUTO = Placement()
