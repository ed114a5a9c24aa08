import signal
import subprocess

import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from offbeat import Callback, InputError, Trainer
from offbeat.tracking.sinks.tensorboard_events import import_progress, read_numbers
from tests.support import OFFBEAT, child_environment
from tests.tracking.test_mlflow_server import until
from tests.training.test_checkpoints import interrupt
from tests.training.test_trainer import column


def points(folder):
    found = {}
    for file in sorted(folder.glob("*tfevents*")):
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                found.setdefault(value.tag, []).append((event.step, value.simple_value))
    return {tag: sorted(each) for tag, each in found.items()}


class ByHand(Callback):
    def after_updates(self, trainer, result):
        trainer.log_scalar("mine", trainer.updates / 2)


def test_chosen_tags_are_written_once_across_a_resume(make_job, caplog):
    chosen = {"enabled": True, "tags": ["*_loss", "acuracy"], "step": "num_rows_trained_lifetime"}
    job = make_job(tensorboard=chosen, resume=True)
    interrupt(job, 3, [ByHand()])
    (job.out / "checkpoints" / "update-000000030" / "SHA256SUMS").unlink()  # so it is done again
    Trainer(job, [ByHand()]).fit()
    found = points(job.out / "tensorboard")
    assert found.keys() == {"critic_loss", "value_loss", "actor_loss", "mine"}
    steps, values = zip(*found["actor_loss"], strict=True)
    assert (steps, values) == ((160, 320, 480, 640), pytest.approx(column(job, "actor_loss")))
    assert found["mine"] == [(10, 5), (20, 10), (30, 15), (40, 20)]
    assert "The tag acuracy never appeared" in caplog.text


def test_anothers_progress_file_is_imported_while_it_grows(tmp_path):
    file, out = tmp_path / "progress.txt", tmp_path / "tensorboard"
    file.write_text("Epoch\tAverageEpRet\tTotalEnvInteracts\tNote\n0\t1.5\t100\tok\n1\t2")
    command = [*OFFBEAT, "tensorboard", file, "--follow", "--tag", "Average*"]
    with subprocess.Popen(command, env=child_environment()) as follower:
        try:
            until(lambda: points(out))
            with file.open("a") as growing:
                growing.write("5\t200\tok\n")
            until(lambda: len(points(out)["AverageEpRet"]) == 2)
        finally:
            follower.send_signal(signal.SIGTERM)
    assert points(out) == {"AverageEpRet": [(100, 1.5), (200, 25)]}
    assert import_progress(file, out, ("Average*",), None, follow=False) == 0
    with pytest.raises(InputError, match=r"no tag 'Epok'.*Did you mean 'Epoch'"):
        import_progress(file, out, ("*",), "Epok", follow=False)


def test_a_title_above_the_header_is_named(tmp_path):
    (file := tmp_path / "progress.txt").write_text("My run\t\nEpoch\tLoss\n0\t1.5\n")
    with pytest.raises(InputError, match="second line holds no number"):
        import_progress(file, tmp_path / "out", ("*",), None, follow=False)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_a_progress_file_is_read_in_any_encoding_that_a_log_may_have(tmp_path, encoding):
    content = "Epoch\tQualité\r\n0\t1.5\r\n1\t2.5".encode(encoding)
    (file := tmp_path / "progress.txt").write_bytes(content)
    rows = [{"Epoch": 0, "Qualité": 1.5}, {"Epoch": 1, "Qualité": 2.5}]
    assert read_numbers(file, is_growing=False) == rows
    file.write_bytes(content[:-1])
    assert read_numbers(file, is_growing=True) == rows[:1]


def test_a_number_in_another_notation_is_never_skipped_as_a_word(tmp_path):
    def read(cell):
        (file := tmp_path / "progress.txt").write_text(f"Epoch\tLoss\n0\t{cell}\n", "utf-8")
        return read_numbers(file, is_growing=False)[0].get("Loss")

    assert (read("\u22122.25"), read("2026-01-02"), read("n/a")) == (-2.25, None, None)
    for cell in ("(2.25)", "2.25-", "-2,25"):
        with pytest.raises(InputError, match=r"row 0, column Loss: .* is no plain number"):
            read(cell)
