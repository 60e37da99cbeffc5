import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.commands import KILLED, finish, metrics, refusal, start, succeed, train_words


def test_every_epoch_is_there_once_however_the_run_went(tiny_set, tmp_path):
    words = train_words(tiny_set, tmp_path, "--epochs", 5)
    succeed(*words, "--steps", 10)
    assert finish(start([*words, "--tensorboard"], kill_at=("step", 8)))[0] == KILLED
    for events in tmp_path.glob("tensorboard/metrics/*"):
        events.write_bytes(b"")  # as when the kill comes before the writer's thread has flushed
    succeed(*words, "--tensorboard", "--steps", 16)
    succeed(*words, "--tensorboard")
    board, pictures = (EventAccumulator(f"{tmp_path}/tensorboard/{name}").Reload() for name in ("metrics", "filters"))
    assert [(event.step, event.value) for event in board.Scalars("val/loss")] == [
        (line["epoch"], pytest.approx(line["val_loss"])) for line in metrics(tmp_path)
    ]
    assert pictures.Images("conv1")[-1].step == 5


def test_a_missing_extra_is_named(tiny_set, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    monkeypatch.delitem(sys.modules, "alexnet_cupy.training.tensorboard", raising=False)
    assert 'pip install -e ".[tensorboard]"' in refusal(*train_words(tiny_set, tmp_path, "--tensorboard"))
