"""How a log is to be understood."""

from typing import Any, Literal

from pydantic import Field, PositiveInt, field_validator

from offbeat.core.settings import Settings
from offbeat.datasets.roles import ROLES
from offbeat.errors import suggestion


class DataOptions(Settings):
    """The data options of the command line. docs/data.md explains each."""

    columns: dict[str, tuple[str, ...]] = Field(default_factory=dict)  # role -> names or globs
    categorical: tuple[str, ...] = ()
    time_limit: PositiveInt | None = None
    episode_end: Literal["terminated", "truncated"] = "truncated"
    one_step: bool = False
    action_space: Literal["discrete", "continuous"] | None = None
    normalized_actions: bool = False
    on_bad_rows: Literal["error", "drop-episode"] = "error"

    @field_validator("columns", mode="before")
    @classmethod
    def _known_roles(cls, columns: Any) -> Any:
        if not isinstance(columns, dict):
            return columns
        for role in columns:
            if role not in ROLES:
                raise ValueError(f"{role!r} is not a column role. {suggestion(str(role), ROLES)}")
        return {role: _names(names) for role, names in columns.items()}

    @field_validator("categorical", mode="before")
    @classmethod
    def _categorical_names(cls, names: Any) -> Any:
        return _names(names)


def _names(names: Any) -> Any:
    if isinstance(names, str):
        return tuple(name.strip() for name in names.split(",") if name.strip())
    return () if names is None else names
