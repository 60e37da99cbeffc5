import subprocess
import sys

from tests.commands import ROOT

WITHOUT_DALI_AND_JUPYTER = """
import sys, pytest
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name in ("nvidia.dali", "nbformat") else find(name, *rest)
sys.exit(pytest.main(sys.argv[1:]))
"""


def test_the_gpu_tests_are_selected_and_absent_packages_skip(tmp_path):
    feeds = "tests/pipelines/feeds/test_feeds.py"
    words = ["-m", "gpu", "-k", "same_pixels", "--basetemp", tmp_path, feeds, "tests/test_notebook.py"]
    command = [sys.executable, "-c", WITHOUT_DALI_AND_JUPYTER, *words]
    output = subprocess.check_output(command, cwd=ROOT, text=True)
    assert all(text in output for text in ("needs DALI", "needs nbformat", "3 passed, 4 skipped")), output
