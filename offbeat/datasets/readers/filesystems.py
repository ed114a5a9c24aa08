"""From a path or URI to its filesystem."""

import os
from pathlib import Path
from urllib.parse import parse_qs, urlencode

import pyarrow as pa
import pyarrow.fs as pafs

from offbeat.core.uris import public_uri
from offbeat.datasets.readers.base import SourceFile, reported_as
from offbeat.errors import InputError, printable


def located(text: str) -> tuple[pafs.FileSystem, str, str]:
    """The filesystem, the path on it, and a name without options or credentials."""
    if "://" not in text:
        return pafs.LocalFileSystem(), Path(text).expanduser().resolve().as_posix(), text
    name = public_uri(text)
    try:
        filesystem, path = pafs.FileSystem.from_uri(_self_contained(text))
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{name}: {str(error).replace(text, name)}") from None
    return filesystem, path.rstrip("/"), name


def files_at(text: str) -> tuple[str, list[SourceFile]]:
    """The name and files of a table of items: one file, or a folder of parts as Spark writes."""
    filesystem, path, name = located(text)
    name = printable(name, 1000)
    with reported_as(f"{name}: cannot be opened"):
        found = [filesystem.get_file_info(path)]
        if found[0].type == pafs.FileType.NotFound:
            raise InputError(f"{name}: no such file or folder, which --action-features names.")
        if not found[0].is_file:
            inside = filesystem.get_file_info(pafs.FileSelector(path))
            found = [each for each in inside if each.is_file and each.base_name[0] not in "._"]
    return name, [
        SourceFile(
            filesystem, each.path, name + each.path[len(path) :], each.size, each.mtime_ns or 0
        )
        for each in sorted(found, key=lambda each: each.path)
    ]


def _self_contained(uri: str) -> str:
    """Keeps an S3 client whose server and keys are given from asking Amazon about either.

    Without an endpoint Arrow looks the bucket's region up, and the AWS library asks EC2's metadata
    address for defaults unless the environment, which Ray's workers inherit, forbids it.
    """
    address, _, query = uri.partition("?")
    if not address.startswith("s3://"):
        return uri
    if "endpoint_override" not in parse_qs(query):
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        if not endpoint:
            return uri
        query = "&".join(filter(None, [query, urlencode({"endpoint_override": endpoint})]))
    if os.environ.get("AWS_ACCESS_KEY_ID") or public_uri(address) != address:
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    return f"{address}?{query}"
