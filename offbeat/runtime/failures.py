"""What one of Ray's errors means for a job."""

from offbeat.errors import OffbeatError, SettingError, TrainingError, WorkerLost

_MOST_LINES = 12


def explained(error: Exception, who: str) -> OffbeatError:
    """`WorkerLost` only if starting again might help. Otherwise it carries Ray's own words."""
    from ray import exceptions

    lines = str(error).strip().splitlines()
    said = "\n".join(lines if len(lines) <= _MOST_LINES else [lines[0], *lines[1 - _MOST_LINES :]])
    if isinstance(error, exceptions.RayTaskError):
        return TrainingError(f"{who} failed: {error}")
    if isinstance(error, exceptions.RuntimeEnvSetupError):
        return SettingError(("runtime_env",), f"Ray cannot set it up. {said}")
    if isinstance(error, exceptions.ActorUnschedulableError) or (
        isinstance(error, exceptions.RayActorError) and error.actor_init_failed
    ):
        return TrainingError(f"{who} cannot start. {said}")
    if isinstance(error, exceptions.OutOfMemoryError):
        return WorkerLost(f"{who} was ended by Ray, since its node ran out of memory.")
    return WorkerLost(f"{who} died.")
