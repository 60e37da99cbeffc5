"""`--tensorboard`: each epoch's metrics, and the first layer's filters."""

from pathlib import Path

import numpy as np
from tensorboardX import SummaryWriter

from alexnet_cupy.batch import has_top5
from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.figures.filters import draw_filters

PICTURE_WIDTH = 600


class TensorBoardLog:
    """Written from each checkpoint, on the checkpointer's thread."""

    def __init__(self) -> None:
        self._writers: list[SummaryWriter] = []
        self._epochs_written = 0

    def add(self, checkpoint: WeightsFile, folder: Path) -> None:
        history = checkpoint.run_state.history
        if not self._writers:
            # A killed run may have lost any of its events, so the metrics are replaced from the first epoch on.
            # Earlier pictures cannot be drawn again, and so are kept apart.
            self._writers = [
                SummaryWriter(str(folder.absolute() / name), purge_step=first, flush_secs=1)
                for name, first in (("metrics", 1), ("filters", len(history)))
            ]
        metrics, filters = self._writers
        news, self._epochs_written = history[self._epochs_written :], len(history)
        for epoch in news:
            for name, value in epoch.model_dump(exclude={"epoch", "step"}, exclude_none=True).items():
                if "top5" not in name or has_top5(len(checkpoint.classes)):
                    metrics.add_scalar(name.replace("train_", "train/").replace("val_", "val/"), value, epoch.epoch)
        if news and (first := checkpoint.model.layers[0]).type == "conv":
            picture = np.asarray(draw_filters(checkpoint, first.name, PICTURE_WIDTH))
            filters.add_image(first.name, picture, len(history), dataformats="HWC")

    def close(self) -> None:
        for writer in self._writers:
            writer.close()
