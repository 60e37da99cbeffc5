"""The cache of the CPU's machine code never serves the wrong code, and is never the reason why a command fails."""

import ast
import os
import shutil
import subprocess
import sys

import pytest

from tests.commands import ROOT

MOMENTS = """
import sys, numpy
from alexnet_cupy.backends.cpu import batch_norm
x = numpy.arange(4, dtype=(sys.argv + ["float64"])[1]).reshape(1, 2, 2, 1)
batch_norm.image_moments(x, moments := numpy.empty((2, 1, 1), x.dtype))
print(*moments.ravel())
"""
RIGHT = "1.5 1.25\n"

FULL_DISK = """
import errno, sys
def refuse(event, arguments):
    if event == "open" and ".nbc.tmp" in str(arguments[0]):
        raise OSError(errno.ENOSPC, "No space left on device")
sys.addaudithook(refuse)
"""

PAUSE = """
import sys
from alexnet_cupy.backends.cpu import compiler
compiler.SECONDS_TO_WAIT = 0
def pause(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("{}"):
        input("paused\\n")
sys.addaudithook(pause)
"""


class Install:
    """A copy of the package, with a cache of its own."""

    def __init__(self, folder):
        self.folder, self.cpu = folder, folder / "alexnet_cupy/backends/cpu"
        shutil.copytree(ROOT / "alexnet_cupy", folder / "alexnet_cupy", ignore=shutil.ignore_patterns("__pycache__"))

    def start(self, program, *words, **variables):
        environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"} | variables
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-B", "-c", program, *words]
        return subprocess.Popen(command, cwd=self.folder, env=environment, encoding="utf-8", **pipes)

    def run(self, *arguments, **variables):
        """What it prints, and whether it compiles."""
        printed, errors = (process := self.start(*arguments, **variables)).communicate(timeout=300)
        assert process.returncode == 0, errors
        return printed, "Compiling" in errors

    def edit(self, name, old, new):
        text = (path := self.folder / "alexnet_cupy" / name).read_text(encoding="utf-8")
        assert old in text
        path.write_text(text.replace(old, new), encoding="utf-8")


@pytest.fixture
def install(tmp_path):
    return Install(tmp_path)


def test_a_read_only_install_compiles_once_and_says_so(install, tmp_path):
    """A file stands where a folder would be made, since permissions do not stop root."""
    (blocked := install.cpu / "__pycache__").touch()

    def compiles(cache):
        printed, has_compiled = install.run(MOMENTS, XDG_CACHE_HOME=str(cache))
        assert printed == RIGHT
        return has_compiled

    cache = tmp_path / "cache"
    assert (compiles(cache), compiles(cache)) == (True, False)
    for pattern in ("*.nbi", "*.nbc"):
        (file,) = cache.rglob(pattern)
        file.write_bytes(b"")
        assert (compiles(cache), compiles(cache)) == (True, False)
    assert compiles(blocked)


def test_after_an_upgrade_on_a_full_disk_the_new_code_runs_and_the_old_is_removed(install):
    assert install.run(MOMENTS)[0] == RIGHT
    install.edit("backends/cpu/batch_norm.py", "variance[image, c] /= pixels", "variance[image, c] /= pixels - 2")
    assert install.run(FULL_DISK + MOMENTS)[0] == "1.5 2.5\n"
    assert [install.run(MOMENTS) for _ in range(2)] == [("1.5 2.5\n", True), ("1.5 2.5\n", False)]
    assert len(list(install.cpu.glob("__pycache__/*.nbc"))) == 1


def test_a_changed_tuple_in_another_file_is_noticed(install):
    program = """
from alexnet_cupy.backends.cpu.activation import Window, _covered
print(_covered(Window(size=3, stride=2, top=0, left=0, out_height=4, out_width=4), 1, 0, 9))"""
    assert install.run(program)[0] == "(2, 5)\n"
    install.edit("models/geometry.py", "    size: int\n    stride: int\n", "    stride: int\n    size: int\n")
    assert install.run(program)[0] == "(2, 5)\n"


@pytest.mark.parametrize("other", ["float32", "float64"])
def test_two_first_runs_at_once_even_if_one_is_suspended(other, install):
    """One writes its index after the other has, and its code before."""
    processes = []
    for ending, kind in ((".nbi", "float64"), (".nbc", other)):
        processes.append(install.start(PAUSE.format(ending) + MOMENTS, kind))
        assert processes[-1].stdout.readline() == "paused\n"
    assert [process.communicate("\n", timeout=300)[0] for process in processes] == [RIGHT, RIGHT]
    assert [install.run(MOMENTS, kind)[0] for kind in ("float64", other)] == [RIGHT, RIGHT]


def test_the_key_covers_every_file_from_which_a_loop_takes_a_name():
    from alexnet_cupy.backends.cpu.compiler import SOURCES

    covered, used = {path for pattern in SOURCES for path in (ROOT / "alexnet_cupy").glob(pattern)}, set()
    for path in (ROOT / "alexnet_cupy/backends/cpu").glob("*.py"):
        nodes = ast.parse(path.read_bytes()).body
        origin = {name.name: node.module for node in nodes if isinstance(node, ast.ImportFrom) for name in node.names}
        for loop in (node for node in nodes if "compiled" in map(ast.unparse, getattr(node, "decorator_list", []))):
            used |= {origin.get(node.id, "") for node in ast.walk(loop) if isinstance(node, ast.Name)}
    ours = {ROOT / f"{module.replace('.', '/')}.py" for module in used if module.startswith("alexnet_cupy")}
    assert ROOT / "alexnet_cupy/models/geometry.py" in ours
    assert ours <= covered
