import os
import subprocess
import sys

import pytest

from alexnet_cupy.files.outputs import write_csv
from tests.commands import KILLED
from tests.marks import posix_only

KILLED_WRITER = """
import psutil, sys
from pathlib import Path
from alexnet_cupy.files.outputs import write_csv
write_csv(Path(sys.argv[1]), ["a"], ([psutil.Process().kill()] for _ in "once"))
"""


def test_each_of_two_writers_puts_a_whole_file_in_place(tmp_path):
    path, meanwhile = tmp_path / "table.csv", []

    def rows():
        yield from [["first"]] * 5000
        write_csv(path, ["name"], [["second"]])
        meanwhile.append(path.read_text(encoding="utf-8"))
        yield from [["first"]] * 5000

    write_csv(path, ["name"], rows())
    assert meanwhile == ["name\nsecond\n"]
    assert path.read_text(encoding="utf-8") == "name\n" + "first\n" * 10_000
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    "name",
    ["[a]+.csv" if sys.platform == "win32" else "[a]*.csv", "猫" * 83 + ".csv"],
    ids=["a pattern", "as long as can be"],
)
def test_the_temporary_files_of_killed_writers_do_not_pile_up(name, tmp_path):
    (mine := tmp_path / ".notes.partial").write_text("the user's")
    for _ in range(3):
        assert subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path / name]).returncode == KILLED
        assert len(list(tmp_path.iterdir())) == 2
    write_csv(tmp_path / name, ["a"], [])
    assert set(tmp_path.iterdir()) == {mine, tmp_path / name}


@posix_only
def test_a_file_gets_the_usual_permissions(tmp_path):
    before = os.umask(0o027)
    try:
        write_csv(tmp_path / "table.csv", ["a"], [])
    finally:
        os.umask(before)
    assert [(path.name, path.stat().st_mode & 0o777) for path in tmp_path.iterdir()] == [("table.csv", 0o640)]
