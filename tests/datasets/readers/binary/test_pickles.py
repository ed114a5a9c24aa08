import pickle
import pickletools
from collections import OrderedDict, defaultdict, deque

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from offbeat.datasets import limits
from offbeat.datasets.readers import unpickling
from offbeat.datasets.readers.binary import pickles
from offbeat.errors import InputError
from tests.datasets import containers
from tests.datasets.readers.binary_files import format_of, read, shrink


def loaded(folder, data):
    (folder / "log").write_bytes(data)
    return read(folder / "log")


@pytest.mark.parametrize("protocol", range(6))
def test_every_protocol_rebuilds_arrays_and_plain_containers(tmp_path, protocol):
    times = np.array(["2030-01-01", "2030-01-02"], "M8[s]")
    log = OrderedDict(
        obs=defaultdict(list, grid=np.asfortranarray(np.arange(8, dtype=">i4").reshape(2, 2, 2))),
        action=deque([np.float32(0.5), np.float32(1.5)], maxlen=9),
        name=np.array(["up", "down"]),
        label=[np.str_("a"), np.str_("")],
        pair=np.array([(1, [2, 3]), (4, [5, 6])], [("a", "u1"), ("b", "f2", (2,))]),
        mixed=np.array([{"k": 1}, {"k": 2}]),
        time=times,
        info={(1, 2): {3}, "empty": np.zeros(0), "frozen": frozenset([4])},
    )
    assert loaded(tmp_path, pickle.dumps(log, protocol)) == {
        "obs": [{"grid": [[0, 1], [2, 3]]}, {"grid": [[4, 5], [6, 7]]}],
        "action": [0.5, 1.5],
        "name": ["up", "down"],
        "label": ["a", ""],
        "pair": [{"a": 1, "b": [2, 3]}, {"a": 4, "b": [5, 6]}],
        "mixed": [{"k": 1}, {"k": 2}],
        "time": times.tolist(),
    }


def test_pickles_that_follow_each_other_are_a_list(tmp_path):
    data = b"".join(pickle.dumps({"obs": [1.0] * n, "action": [n] * n}) for n in (1, 2))
    assert loaded(tmp_path, data)["episode"] == ["log#0", "log#1", "log#1"]


@pytest.mark.parametrize("container", ["pickle", "npy", "torch", "legacy torch"])
def test_nothing_is_run_and_the_name_is_given(tmp_path, container):
    class Folder:
        def __reduce__(self):
            import os

            return os.mkdir, (str(tmp_path / "made"),)

    path = containers.CONTAINERS[container]({"action": [Folder()]}, tmp_path)
    with pytest.raises(InputError, match=r"names posix\.mkdir, which is not allowed"):
        read(path)
    assert not (tmp_path / "made").exists()


def doubled(times):
    value = [0.0]
    for _ in range(times):
        value = [value, value]
    return value


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\x80\2cstable_baselines3.common.buffers\nReplayBuffer\n", r"ReplayBuffer.*numpy\.savez"),
        (pickle.dumps({"action": doubled(40)}), "uses the same values"),
        (b"\x80\2]q\0h\0a.", "nested more than"),
        (b"\x80\2})" + b"\x85" * 9 + b"Ns.", "key that is neither"),
        (b"\x80\4\x8e" + (1 << 40).to_bytes(8, "little"), "holds over 2 GiB"),
        (b"\x80\5\x96" + (1 << 30).to_bytes(8, "little"), "cut short"),
        (b"\x80\2\x82\1.", "not allowed"),
        (b"\x80\2cnumpy\ndtype\n}b.", "sets the state"),
        (b"\x80\2" + b"]" * 2000, "too many separate objects"),
        (pickle.dumps([(1, 2, 3)]), "its 3 columns have no names. Give them with --names"),
        (pickle.dumps([(1, 2, 3), (1, 2)]), "rows differ in length"),
        (pickle.dumps([]), "empty list"),
    ],
)
def test_what_cannot_be_read_safely_is_refused(tmp_path, monkeypatch, data, message):
    monkeypatch.setattr(unpickling, "INSTRUCTIONS", 1000)
    with pytest.raises(InputError, match=f"^log: cannot be read as pickle: .*{message}"):
        loaded(tmp_path, data)


def test_one_text_cannot_be_copied_without_end(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "EXPANSION_FREE_BYTES", 0)
    start = b"\x80\2c_codecs\nencode\nq\0X\xe8\3\0\0" + b"a" * 1000 + b"N\x86q\1"
    with pytest.raises(InputError, match="builds far more than it holds"):
        loaded(tmp_path, start + b"h\0h\1R" * 9 + b".")


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("streamed_bytes", [0, 1 << 20])
def test_tensors_of_any_type_and_stride(tmp_path, monkeypatch, is_zip, streamed_bytes):
    base = torch.arange(24.0).reshape(6, 4)
    log = {
        "obs": base[3:],
        "turned": base.T[1:],
        "action": torch.nn.Parameter(base[:3, 1].clone()),
        "short": base[::2].to(torch.bfloat16),
        "same": torch.tensor([7]).expand(3),
        "done": base[:3, 0] > 4,
    }
    monkeypatch.setattr(pickles, "_STREAMED_BYTES", streamed_bytes)
    shrink(monkeypatch)
    path = containers.write_torch(log, tmp_path, is_zip)
    assert format_of(path) == "torch.save"
    assert read(path) == {name: tensor.tolist() for name, tensor in log.items()}


def test_a_tensor_cannot_reach_beyond_its_storage(tmp_path):
    data = containers.write_torch({"action": torch.zeros(7)}, tmp_path, is_zip=False).read_bytes()
    with pytest.raises(InputError, match="beyond its storage"):
        loaded(tmp_path, data.replace(b"K\7\x85", b"K\11\x85"))


SOUND = pickletools.optimize(pickle.dumps(containers.flat(containers.known_episodes(0, [2])), 4))


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.integers(2, len(SOUND) - 1), st.integers(0, 255))
def test_damage_gives_rows_or_a_message(tmp_path_factory, position, byte):
    data = SOUND[:position] + bytes([byte]) + SOUND[position + 1 :]
    try:
        assert loaded(tmp_path_factory.mktemp("log"), data)
    except InputError as error:
        assert str(error).startswith("log: ")
