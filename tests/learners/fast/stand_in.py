"""A capture for machines without a GPU."""

from offbeat.learners.fast.program import Program
from offbeat.learners.fast.recording import recording


def capture_on_cpu(action):
    """As a CUDA graph does, it replays kernels on fixed addresses, and runs no Python again."""
    action()  # a real capture's warm-up also changes the state
    with recording() as recorder:
        action()
    assert recorder.obstacle is None
    program = Program(recorder.kernels, {}, [])
    return lambda: program({})
