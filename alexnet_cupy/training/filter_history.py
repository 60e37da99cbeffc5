"""The first layer's filters after each epoch, for `report` to show how they formed. A run can resume without them."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.console import log
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files import hdf5
from alexnet_cupy.files.locking import FolderLock
from alexnet_cupy.models.shapes import weighted_layers

FILE_NAME, KIND = "filter_history.h5", "filter history"
MAX_BYTES, MAX_EPOCHS = 16 << 20, 600
"""Room for `alexnet`'s 90 epochs, and for `cifar-11`'s 450."""

FilterHistory = dict[int, NDArray[np.float32]]
"""By epoch, in order. Epoch 0 is the start."""


def with_epoch(history: FilterHistory, epoch: int, filters: NDArray[np.float32]) -> FilterHistory:
    """Returns a new history, as the writer may be reading the old. Long runs keep every 2nd epoch, then every 4th."""
    room = min(max(MAX_BYTES // filters.nbytes - 2, 1), MAX_EPOCHS)
    stride = 1 << ((epoch - 1) // room).bit_length()
    return {number: weights for number, weights in history.items() if number % stride == 0} | {epoch: filters}


def write_history(run: Path, history: FilterHistory, lock: FolderLock) -> None:
    with hdf5.create(run / FILE_NAME, KIND, lock) as file:
        hdf5.write_array(file, "epochs", np.array(list(history), np.int64))
        filters = np.array(list(history.values()), np.float32)
        file.create_dataset("filters", data=filters, chunks=(1, *filters.shape[1:]), fletcher32=True)


def read_filter_history(run: Path, checkpoint: WeightsFile) -> FilterHistory:
    """Reads up to the checkpoint's epoch. After a kill or a divergence, the file may hold later ones."""
    if not (checkpoint.state and (run / FILE_NAME).exists()):
        return {}
    shape = weighted_layers(checkpoint.model, len(checkpoint.classes))[0].arrays["weight"].shape
    try:
        with hdf5.read(run / FILE_NAME, KIND) as file:
            epochs = hdf5.dataset(file, "epochs", (None,), "i")[()].tolist()
            filters = np.asarray(hdf5.dataset(file, "filters", (len(epochs), *shape), "f")[()], np.float32)
    except AlexNetError:
        log.warning("%s is damaged, so the filters' history until now is left out.", run / FILE_NAME)
        return {}
    kept = zip(epochs, filters, strict=True)
    return {
        epoch: weights
        for epoch, weights in kept
        if epoch <= len(checkpoint.state.history) and np.isfinite(weights).all()
    }
