"""The base of every group of settings, and the wording of their errors."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from offbeat.errors import SettingError, printable, suggestion


class Settings(BaseModel):
    """Typed and frozen. A bad value or a mistyped key raises `InputError` naming it."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise explain(error) from None

    # Pydantic would otherwise call `__init__` for nested groups, hiding where an error lies.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            refuse_unknown_keys(values, cls.model_fields, cls._nested_keys())
        return values

    @classmethod
    def _nested_keys(cls) -> list[str]:
        return [
            f"{name}.{key}"
            for name, field in cls.model_fields.items()
            if isinstance(field.annotation, type) and issubclass(field.annotation, Settings)
            for key in field.annotation.model_fields
        ]


def refuse_unknown_keys(
    values: Mapping[Any, Any], known: Iterable[str], nested: Iterable[str] = ()
) -> None:
    for key in values:
        if key not in known:
            elsewhere = [path for path in nested if path.endswith(f".{key}")]
            hint = f"Did you mean {elsewhere[0]!r}?" if elsewhere else suggestion(str(key), known)
            raise SettingError((str(key),), f"there is no such setting. {hint}")


def explain(error: ValidationError) -> SettingError:
    """The first of pydantic's findings, in a sentence."""
    finding = error.errors()[0]
    path = tuple(map(str, finding["loc"]))
    cause = finding.get("ctx", {}).get("error")
    if isinstance(cause, SettingError):
        return SettingError(path + cause.path, cause.problem)
    if cause is not None:
        return SettingError(path, str(cause))
    if finding["type"] == "missing":
        return SettingError(path, "it is required.")
    rule = finding["msg"].replace("Input should", "it should")
    return SettingError(path, f"{rule}, not {printable(repr(finding['input']))}.")


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        is_group = isinstance(value, Mapping) and bool(value)
        flat |= flattened(value, f"{prefix}{key}.") if is_group else {f"{prefix}{key}": value}
    return flat
