"""One reader a format, and the choice between them."""

from offbeat.datasets.readers.base import HEAD_BYTES, Reader, SourceFile
from offbeat.datasets.readers.binary.arrow import ArrowReader
from offbeat.datasets.readers.binary.bundles import refuse_pointer
from offbeat.datasets.readers.binary.lerobot import LeRobotReader
from offbeat.datasets.readers.binary.npz import NpyReader, NpzReader
from offbeat.datasets.readers.binary.parquet import ParquetReader
from offbeat.datasets.readers.binary.pickles import PickleReader, TorchReader
from offbeat.datasets.readers.binary.tfrecord import TfRecordReader
from offbeat.datasets.readers.binary.xlsx import XlsxReader
from offbeat.datasets.readers.binary.zarr import ZarrReader
from offbeat.datasets.readers.dialects.d3rlpy import D3rlpyV1Reader, D3rlpyV2Reader
from offbeat.datasets.readers.dialects.d4rl import D4rlReader
from offbeat.datasets.readers.dialects.minari_arrow import MinariArrowReader
from offbeat.datasets.readers.dialects.minari_hdf5 import MinariHdf5Reader
from offbeat.datasets.readers.dialects.reagent import TABLE_READERS, ReAgentReader
from offbeat.datasets.readers.dialects.rllib_columns import RllibPackedReader
from offbeat.datasets.readers.dialects.rllib_episodes import RllibEpisodeReader
from offbeat.datasets.readers.dialects.rllib_json import SampleBatchReader
from offbeat.datasets.readers.textual.csv import CsvReader
from offbeat.datasets.readers.textual.json import JsonReader
from offbeat.errors import InputError

_OLD_EXCEL = b"\xd0\xcf\x11\xe0"
# The first to recognise a file reads it, so a dialect comes before the format it is built on.
READERS: tuple[Reader, ...] = (
    MinariArrowReader(),
    RllibEpisodeReader(),
    LeRobotReader(),
    RllibPackedReader(),
    *TABLE_READERS,
    ParquetReader(),
    ArrowReader(),
    MinariHdf5Reader(),
    D3rlpyV2Reader(),
    D3rlpyV1Reader(),
    D4rlReader(),
    NpzReader(),
    NpyReader(),
    ZarrReader(),
    XlsxReader(),
    TorchReader(),
    TfRecordReader(),
    PickleReader(),
    # Text has no magic number, so it is tried last.
    SampleBatchReader(),
    ReAgentReader(),
    JsonReader(),
    CsvReader(),
)


def reader_for(file: SourceFile) -> Reader:
    """The reader for a file, chosen by its content."""
    try:
        with file.open() as source:
            head = source.read(HEAD_BYTES)
    except OSError as error:
        raise InputError(f"{file.name}: cannot be opened: {error}") from error
    if not head:
        raise InputError(f"{file.name}: the file is empty.")
    refuse_pointer(file)
    if head.startswith(_OLD_EXCEL):
        raise InputError(f"{file.name}: an old or encrypted Office file. Save it as xlsx or CSV.")
    for reader in READERS:
        if reader.recognises(file, head):
            return reader
    known = ", ".join(dict.fromkeys(reader.name for reader in READERS))
    raise InputError(f"{file.name}: not in a format that offbeat reads ({known}).")
