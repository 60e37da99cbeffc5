import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from alexnet_cupy.cli.main import COMMANDS, main
from alexnet_cupy.cli.show import show
from alexnet_cupy.console import bars
from tests.commands import succeed

PROGRESS = """
from alexnet_cupy.console.bars import progress
with progress("Step") as show:
    show(1, 4, "loss 2.3")
"""


def test_version():
    assert succeed("--version").stdout.split()[-1] == version("alexnet-cupy")


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("pre", ["prepare", "predict"]),
        ("train --fr", ["--freeze"]),
        ("train --model cifar-1", ["cifar-11", "cifar-13"]),
        ("eval --per-class wrong.txt --crops 1", ["1", "10"]),
    ],
)
def test_shell_completion(typed, offered):
    asked = {"_ALEXNET_CUPY_COMPLETE": "bash_complete", "COMP_WORDS": f"alexnet-cupy {typed}"}
    result = CliRunner().invoke(main, env=asked | {"COMP_CWORD": str(len(typed.split()))}, prog_name="alexnet-cupy")
    assert [line.removeprefix("plain,") for line in result.stdout.split()] == offered


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_a_bar_in_colour_unless_it_asks_not_to(no_color):
    screen, child_end = pty.openpty()
    environment = os.environ | {"TERM": "xterm-256color", "NO_COLOR": no_color}
    subprocess.run([sys.executable, "-c", PROGRESS], stderr=child_end, env=environment, check=True)
    os.close(child_end)
    shown = b""
    with suppress(OSError), os.fdopen(screen, "rb", 0) as stream:
        while more := stream.read(4096):
            shown += more
    assert b"25%" in shown
    assert bool(re.search(rb"\x1b\[[39]\d", shown)) != bool(no_color)


def test_help_has_examples_and_imports_nothing_heavy():
    for command in (*COMMANDS, *(f"show {view}" for view in show.commands)):
        assert f"alexnet-cupy {command}" in succeed(*command.split(), "--help").stdout.partition("Example:")[2]
    script = "import sys; from alexnet_cupy.cli.main import main; main(['-h'], standalone_mode=False); "
    script += "print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "h5py", "PIL", "pydantic", "rich"} & set(modules)


def test_progress_is_plain_lines_in_a_log(capsys, monkeypatch):
    monkeypatch.setattr(bars, "SECONDS_BETWEEN_PLAIN_LINES", 0)
    with bars.progress("Step") as show:
        show(1000, 4000, "loss 2.3")
        show(2000, 4000, "loss 2.1")
    assert capsys.readouterr().err.splitlines()[-1].startswith("Step 2,000/4,000  loss 2.1  0:00:")


def test_the_time_left_does_not_count_an_earlier_stage(capsys, monkeypatch):
    monkeypatch.setattr(bars, "time", SimpleNamespace(monotonic=iter([0, 1000, 1100]).__next__))
    with bars.progress("Preparing") as show:
        show(0, None, "listing")
        show(10, 1010, "train")
        show(510, 1010, "train")
    assert capsys.readouterr().err == "Preparing 510/1,010  train  0:01:40 left\n"
