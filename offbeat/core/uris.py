"""Telling URIs from paths, and keeping credentials out of whatever is shown or stored."""

import os


def public_uri(uri: str) -> str:
    """A URI without the credentials and options that it may carry; a plain path as it is."""
    scheme, separator, rest = uri.partition("://")
    if not separator:
        return uri
    rest = rest.partition("?")[0]
    if "@" in rest and ":" in rest.partition("/")[0]:
        rest = rest.partition("@")[2]
    return f"{scheme}://{rest}"


def is_registered(policy: str | os.PathLike[str]) -> bool:
    """Whether it names a model in MLflow's registry, and no path of that name exists."""
    return os.fspath(policy).startswith("models:/") and not os.path.lexists(policy)
