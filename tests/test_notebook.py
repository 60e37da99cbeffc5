import json
import re
import sys

import nbformat
from nbclient import NotebookClient

from alexnet_cupy.pipelines.dataset.examples import draw_photos
from tests.commands import ROOT, metrics

NOTEBOOK = ROOT / "notebooks/paper.ipynb"

# Jupyter's stop button sends the kernel a SIGINT.
INTERRUPTED = """
import logging, os, signal
def state():
    return signal.getsignal(signal.SIGINT), *logging.root.handlers, *logging.getLogger("alexnet_cupy").handlers
def stop(line):
    os.kill(os.getpid(), signal.SIGINT)
before = state()
try:
    alexnet_cupy.train("work/prepared", model="mini", run="stopped", on_epoch=stop)
except KeyboardInterrupt:
    print("interrupted", state() == before)
"""


def test_it_is_stored_without_outputs():
    nbformat.validate(notebook := nbformat.read(NOTEBOOK, 4))
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


def test_it_runs_in_a_real_kernel_at_a_tiny_size(tmp_path, monkeypatch):
    draw_photos(tmp_path / "photos", 64, train=2, val=1)
    (kernel := tmp_path / "kernels/python3").mkdir(parents=True)  # this environment's, whatever the user has installed
    start = [sys.executable, "-m", "ipykernel", "-f", "{connection_file}"]
    (kernel / "kernel.json").write_text(json.dumps({"argv": start, "display_name": "test", "language": "python"}))
    for name in ("JUPYTER_PATH", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))

    notebook = nbformat.read(NOTEBOOK, 4)
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    parameters.source += '\nPHOTOS, EPOCHS = "photos", 2'
    notebook.cells.append(nbformat.v4.new_code_cell(INTERRUPTED))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    sys.modules.pop("ipykernel", None)  # or later tests in this process would take it for a notebook

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 15
    assert ("epoch 2/2" in printed, printed.count("  ok")) == (True, 8)
    assert set(re.findall(r"Warning.{,23}", printed)) == {"Warning: 16 photos are too few"}
    assert re.search(r"\rStep \d+% \|", printed)
    assert (tmp_path / "work/report.html").exists()
    assert ("interrupted True" in printed, len(metrics(tmp_path / "stopped"))) == (True, 1)
