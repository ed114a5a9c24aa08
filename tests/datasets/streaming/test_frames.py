"""Images that are held once, and their random shifts."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from offbeat import InputError, OfflineData, OfflinePreLearner, TorchLearner, Trainer
from offbeat.algos import ALGORITHMS, BC, IQL
from offbeat.core.frames import FRAMES, rows_of
from offbeat.core.spaces import Field, ObservationSpace
from offbeat.learners.feeding.shifting import with_shifts
from offbeat.prelearners import History, NStep
from tests.datasets.episode_logs import small_pieces
from tests.training.test_checkpoints import interrupt


def image_log(folder, lengths, following=None):
    """`following` adds next observations: those of the next rows, or others."""
    random, rows = np.random.default_rng(0), sum(lengths)
    frames = random.integers(256, size=(2, rows, 8, 8), dtype=np.uint8)
    arrays = {"observations": frames[0], "actions": random.integers(3, size=rows)}
    arrays |= {"rewards": random.normal(size=rows), "terminals": np.zeros(rows)}
    arrays["timeouts"] = np.isin(np.arange(1, rows + 1), np.cumsum(lengths))
    if following:
        is_chained = (following == "chained") & ~arrays["timeouts"][:, None, None]
        arrays["next_observations"] = np.where(is_chained, np.roll(frames[0], -1, 0), frames[1])
    np.savez(path := folder / f"{following}-{'-'.join(map(str, lengths))}.npz", **arrays)
    return path


class Whole(OfflinePreLearner):
    def transform(self, episodes):
        return super().transform(episodes)


def inverted(episodes, spec):
    changed = {name: 255 - episodes[name] for name in ("pixels", "next_pixels")}
    return episodes.with_columns(**changed).filter(episodes.step % 5 != 1)


@given(
    lengths=st.lists(st.integers(2, 160), min_size=1, max_size=3),
    following=st.sampled_from([None, "chained"]),
    name=st.sampled_from(["bc", "iql", "marwil", "cql"]),
    history=st.integers(1, 4),
    transforms=st.sampled_from([(), (inverted,)]),
    window_rows=st.sampled_from([16, 1000]),
)
def test_shared_frames_give_the_batches_that_whole_images_do(
    tmp_path, lengths, following, name, history, transforms, window_rows
):
    with small_pieces(70):
        data = OfflineData(image_log(tmp_path, lengths, following))
    shared, whole = (
        kind.for_algorithm(ALGORITHMS[name](), data.spec, history=history, transforms=transforms)
        for kind in (OfflinePreLearner, Whole)
    )
    assert (shared.shares_frames, whole.shares_frames) == (True, False)
    streams = (data.sample(8, prelearner=p, window_rows=window_rows)[0] for p in (shared, whole))
    for found, expected in zip(*streams, strict=True):
        assert found.keys() == expected.keys()
        for column in found:
            np.testing.assert_array_equal(found[column], expected[column], strict=True)


@pytest.mark.parametrize(
    ("following", "frames"), [(None, 200), ("chained", 204), ("unrelated", 400)]
)
def test_a_window_holds_each_frame_once_and_is_sized_by_that(tmp_path, following, frames):
    data = OfflineData(image_log(tmp_path, [50] * 4, following), chain="keep")
    prelearner = OfflinePreLearner.for_algorithm(IQL(), data.spec, history=4)
    [stream] = data.sample(8, prelearner=prelearner)
    [window] = stream.windows(0)
    assert window[FRAMES].shape == (frames, 64)
    held = sum(each.nbytes for each in window.values()) / len(window["obs"])
    assert held <= data.row_bytes(prelearner) <= held + 16
    assert rows_of(window, np.arange(3))["next_pixels"].shape == (3, 4 * 64)


def test_a_transform_after_the_history_sees_whole_images(tmp_path):
    spec = OfflineData(image_log(tmp_path, [9])).spec
    assert OfflinePreLearner(spec, [inverted, History(2), NStep(2)]).shares_frames
    assert not OfflinePreLearner(spec, [History(2), inverted]).shares_frames


def test_a_learner_ends_on_the_same_weights_either_way(tmp_path):
    data, digests = OfflineData(image_log(tmp_path, [50] * 4)), set()
    for kind in (OfflinePreLearner, Whole):
        algorithm = IQL(hidden=(8,))
        prelearner = kind.for_algorithm(algorithm, data.spec, history=2, random_shift=2)
        learner = TorchLearner(algorithm, prelearner.spec)
        learner.update_from_iterator(data.sample(32, prelearner=prelearner, window_rows=64), 9)
        digests.add(learner.weights_sha256())
    assert len(digests) == 1


@pytest.mark.parametrize(
    ("shape", "sides"), [((9, 10), (0, 1)), ((9, 10, 3), (0, 1)), ((3, 9, 10), (1, 2))]
)
def test_a_shift_is_a_crop_of_the_image_with_its_edges_drawn_out(shape, sides):
    space = ObservationSpace((), (Field("front", shape), Field("back", (8, 8))), history=2)
    pixels = torch.randint(256, (300, 2 * space.pixels), dtype=torch.uint8)
    batch = with_shifts({"pixels": pixels, "next_pixels": pixels}, space, 2, torch.Generator())
    assert not batch["pixels"].equal(batch["next_pixels"])
    before, after = (
        space.split_images(each.view(300, 2, -1).numpy())[0] for each in (pixels, batch["pixels"])
    )
    padded = np.pad(
        before, [(0, 0)] * 2 + [(2 * (at in sides),) * 2 for at in range(len(shape))], "edge"
    )
    fits = []
    for down, across in np.ndindex(5, 5):
        crop = padded.take(range(down, down + 9), 2 + sides[0])
        crop = crop.take(range(across, across + 10), 2 + sides[1])
        fits.append((crop == after).reshape(300, -1).all(1))
    assert (np.sum(fits, 0) == 1).all()  # one shift for the whole history
    assert np.any(fits, 1).all()


def test_shifts_change_what_is_learned_and_resume_exactly(make_job, tmp_path):
    data = str(image_log(tmp_path, [50] * 4))
    settings = {"data": data, "updates": 20, "prelearner__random_shift": 2}
    interrupt(job := make_job(resume=True, **settings), 1)
    jobs = job, make_job("whole", **settings), make_job("plain", data=data, updates=20)
    resumed, whole, plain = (Trainer(each).fit()["weights_sha256"] for each in jobs)
    assert resumed == whole != plain


def test_shifts_need_images(log):
    with pytest.raises(InputError, match=r"prelearner\.random_shift: the networks see no images"):
        OfflinePreLearner.for_algorithm(BC(), OfflineData(log).spec, random_shift=4)
