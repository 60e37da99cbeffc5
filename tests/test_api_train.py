import inspect
import json
import logging
import os
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import Barrier

import numpy as np
import pytest

import alexnet_cupy
from alexnet_cupy import AlexNetError, system
from alexnet_cupy.checkpoint.weights_file import read_weights
from alexnet_cupy.cli.train import train as command
from alexnet_cupy.network.network import Network
from alexnet_cupy.pipelines.dataset.examples import draw_photos
from tests.commands import MPIEXEC, assert_same_run, before_call, metrics, refusal, succeed, train_words
from tests.marks import posix_only
from tests.nets import TINY_FILE, assert_close

LOGGER = logging.getLogger("alexnet_cupy")


@pytest.fixture(autouse=True)
def _as_in_a_new_program(monkeypatch):
    """The commands that other tests run in this process leave their handler behind."""
    monkeypatch.setattr(LOGGER, "handlers", [])
    LOGGER.setLevel(logging.NOTSET)


@pytest.fixture
def train(tiny_set, tmp_path):
    return partial(alexnet_cupy.train, tiny_set, model=TINY_FILE, run=tmp_path / "run", cpu=True, epochs=10)


def process_state():
    handlers = [signal.getsignal(number) for number in sorted(signal.valid_signals())]
    loggers = [(list(own.handlers), own.level, own.propagate) for own in (LOGGER, logging.root)]
    return handlers, loggers, sys.stdout, sys.stderr, list(warnings.filters)


def test_it_is_the_command(train, tiny_run, tmp_path, capsys):
    before, lines = process_state(), []
    model = train(on_epoch=lines.append, seed=np.int64(0), gpus=None, without=None)
    assert process_state() == before
    assert_same_run(tmp_path / "run", tiny_run)
    assert lines == [
        json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text(encoding="utf-8").splitlines()
    ]
    image = np.random.default_rng(0).integers(0, 256, (28, 28, 3), np.uint8)
    assert_close(model.predict(image), alexnet_cupy.load(tiny_run / "best.h5", "cpu").predict(image), 0)
    assert "epoch 10/10" in capsys.readouterr().err

    assert train(on_epoch=lines.append).classes == model.classes
    assert (len(lines), "already reached" in capsys.readouterr().err) == (10, True)


def test_every_flag_is_a_keyword_with_the_same_default():
    keywords = {name: own.default for name, own in inspect.signature(alexnet_cupy.train).parameters.items()}
    flags = command.make_context("train", []).params
    assert keywords.keys() == {*flags, "on_epoch"}
    for name, value in flags.items():  # the command gives a Path for a str, and a list for a tuple
        value = str(value) if isinstance(value, Path) else tuple(value) if isinstance(value, list) else value
        assert (type(value), value) == (type(keywords[name]), keywords[name]), name


def test_the_keywords_reach_the_run(train, tiny_set, tiny_run, tmp_path):
    pretrained = tiny_run / "best.h5"
    flags = f"--epochs 3 --lr 0.02 --schedule constant --warmup 1 --balance --seed 3 --steps 6 --init {pretrained} "
    flags += "--freeze conv1 --batch-size 10 --without lrn --activation tanh --loader pillow --no-cache"
    train(
        epochs=3, lr=0.02, schedule="constant", warmup=1, balance=True, seed=3, steps=6,
        init=pretrained, freeze="conv1",
        batch_size=10, without="lrn", activation="tanh", loader="pillow", no_cache=True,
    )  # fmt: skip
    succeed(*train_words(tiny_set, tmp_path / "command", *flags.split()))
    assert_same_run(tmp_path / "run", tmp_path / "command")
    assert (
        len({read_weights(tmp_path / name / "last.h5").settings.model_dump_json() for name in ("run", "command")}) == 1
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("epochs", 0), ("epochs", 2.5), ("lr", 0), ("lr", float("nan")), ("batch_size", 65537), ("seed", 2**32)],
        *[("schedule", "linear"), ("without", "relu"), ("activation", "none"), ("precision", "fp64"), ("steps", -1)],
        *[("loader", "raw"), ("workers", 0), ("hw_decoder_load", 2), ("warmup", -1), ("gpus_per_replica", 3)],
    ],
)
def test_what_the_command_refuses_is_refused_by_name(name, value, train, tiny_set, tmp_path):
    with pytest.raises(AlexNetError, match=f"^{name} is {value!r}. It should"):
        train(**{name: value})
    assert not (tmp_path / "run").exists()
    flag = f"--{name.replace('_', '-')}"
    assert flag in refusal(*train_words(tiny_set, tmp_path / "run", flag, value))


def test_other_mistakes(train, tmp_path):
    train(steps=1)
    before = process_state()
    for keywords, cause in [
        ({"seed": 1}, "--seed was 0 and is now 1"),
        ({"model": "vgg"}, "no preset or model file called vgg"),
        ({"run": None}, "run is None. It should be a path"),
        ({"on_epoch": 3}, "on_epoch is 3. It should be callable"),
        ({"gpus": 0}, "contradict"),
        ({"run": tmp_path / ("x" * 300)}, "Cannot use .* as the run folder" if sys.platform == "win32" else "too long"),
    ]:
        with pytest.raises(AlexNetError, match=cause):
            train(**keywords)
    assert process_state() == before


def test_ctrl_c_saves_and_the_same_call_continues(train, tiny_run, tmp_path, monkeypatch):
    before_call(monkeypatch, Network, "train", 13, lambda: signal.raise_signal(signal.SIGINT))
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            train()
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert read_weights(tmp_path / "run/last.h5").step == 13
    train()
    assert_same_run(tmp_path / "run", tiny_run)


@pytest.mark.parametrize("is_ignored", [False, True])
def test_the_callers_own_handler_has_the_last_word(is_ignored, train, tmp_path, monkeypatch):
    saved = []
    handler = signal.SIG_IGN if is_ignored else lambda *_: saved.append(read_weights(tmp_path / "run/last.h5").step)
    before_call(monkeypatch, Network, "train", 7, lambda: signal.raise_signal(system.STOP_SIGNALS[0]))
    earlier = signal.signal(system.STOP_SIGNALS[0], handler)
    try:
        train(epochs=2)
    finally:
        assert signal.signal(system.STOP_SIGNALS[0], earlier) is handler
    assert (saved, len(metrics(tmp_path / "run"))) == (([], 2) if is_ignored else ([7], 1))


def test_two_threads_train_at_once_and_on_epoch_can_stop_one(train, tiny_run, tmp_path, capsys):
    before, both = process_state(), Barrier(2, timeout=100)

    def meet_and_stop(line, last):
        if line["epoch"] == 1:
            both.wait()
        if line["epoch"] == last:
            raise FileNotFoundError("enough")

    with ThreadPoolExecutor(2) as threads:
        short = threads.submit(train, run=tmp_path / "short", on_epoch=partial(meet_and_stop, last=4))
        threads.submit(train, on_epoch=partial(meet_and_stop, last=None)).result()
    assert repr(short.exception()) == "FileNotFoundError('enough')"
    assert (read_weights(tmp_path / "short/last.h5").step, len(metrics(tmp_path / "short"))) == (20, 4)
    assert_same_run(tmp_path / "run", tiny_run)
    assert (process_state(), "epoch 10/10" in capsys.readouterr().err) == (before, True)


def test_the_callers_logging_gets_what_it_asked_for(train, tmp_path, caplog, capsys):
    train(steps=5, freeze="conv1", run=tmp_path / "a")
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    shown = capsys.readouterr().err
    assert ("epoch  1/10" in shown, "keep their random weights" in shown) == (True, False)

    with caplog.at_level(logging.INFO):
        train(steps=5, run=tmp_path / "b")
    assert (caplog.text.count("epoch  1/10"), capsys.readouterr().err) == (1, "")

    LOGGER.setLevel(logging.WARNING)
    train(steps=5, run=tmp_path / "c")
    assert (capsys.readouterr().err, LOGGER.level) == ("", logging.WARNING)


def test_on_gpus_the_callers_card_stays_and_replicas_are_not_launched(train, machine):
    assert train(cpu=False, gpus=1, steps=2).predict(np.zeros((28, 28, 3), np.uint8)).shape == (1, 8)
    assert machine.gpu == 0
    with pytest.raises(AlexNetError, match="mpiexec -n 2 python"):
        train(cpu=False, gpus=[0, 1], gpus_per_replica=1)


SCRIPT = f"""
import alexnet_cupy
from alexnet_cupy.pipelines.dataset import prepare
from alexnet_cupy.training.checkpointer import Checkpointer
prepare.CORES, Checkpointer._draw_curves = 2, lambda *_, **__: None
model = alexnet_cupy.train("photos", model={str(TINY_FILE)!r}, cpu=True, epochs=1, on_epoch=lambda _: print("epoch"))
print("classes", len(model.classes))
"""


@posix_only
def test_a_script_needs_no_main_guard_and_mpiexec_makes_replicas_of_it(tmp_path):
    draw_photos(tmp_path / "photos", 28, train=25, val=1)  # enough to be worth two workers
    (tmp_path / "script.py").write_text(SCRIPT, encoding="utf-8")
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    words = [MPIEXEC, "-n", "2", sys.executable, "script.py"]
    printed = subprocess.check_output(words, cwd=tmp_path, env=environment, text=True, timeout=300)
    assert (printed.count("epoch"), printed.count("classes")) == (1, 2)
    assert read_weights(tmp_path / "run/last.h5").settings.devices.startswith("2 replicas")
