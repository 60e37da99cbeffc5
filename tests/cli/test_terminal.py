import os
import re
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from alexnet_cupy.cli.main import main
from alexnet_cupy.cli.show import show
from alexnet_cupy.cli.terminal import show_log
from alexnet_cupy.console import progress
from tests.commands import succeed
from tests.marks import posix_only

PROGRESS = """
from alexnet_cupy.cli.terminal import show_log
from alexnet_cupy.console import progress
import time
show_log()
with progress("Step") as show:
    show(0, 4, "")
    time.sleep(0.3)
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


@posix_only
def test_a_terminal_gets_a_bar_with_no_colour():
    import termios

    screen, child_end = os.openpty()
    termios.tcsetwinsize(child_end, (24, 80))
    subprocess.run([sys.executable, "-c", PROGRESS], stderr=child_end, check=True)
    os.close(child_end)
    shown = b""
    with suppress(OSError), os.fdopen(screen, "rb", 0) as stream:
        while more := stream.read(4096):
            shown += more
    assert re.search(r"\rStep 25% \|.+\| 1/4, 00:\d\d left, loss 2.3", shown.decode())
    assert b"\x1b" not in shown


def test_help_has_examples_and_imports_nothing_heavy():
    for command in (*main.commands, *(f"show {view}" for view in show.commands)):
        assert f"alexnet-cupy {command}" in succeed(*command.split(), "--help").stdout.partition("Example:")[2]
    script = "import sys; from alexnet_cupy.cli.main import main; main(['-h'], standalone_mode=False); "
    script += "print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "h5py", "PIL", "pydantic", "psutil"} & set(modules)


def test_a_log_gets_plain_lines_whose_time_left_counts_only_the_present_stage(capsys, monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr("tqdm.std.time", lambda: clock.now)
    show_log()
    with progress("Preparing") as show:
        for clock.now, *report in [
            (0, 0, None, "listing"),
            (1000, 10, 1010, "a"),
            (1001, 20, 1010, "b"),
            (1100, 510, 1010, "c"),
        ]:
            show(*report)
    assert capsys.readouterr().err == "Preparing 510/1,010, 01:40 left, c\n"
