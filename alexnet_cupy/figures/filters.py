"""Figure 3: a convolution's filters, the first column's above the second's."""

from math import isqrt

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.figures.drawing import mosaic
from alexnet_cupy.models.shapes import weighted_layers


def draw_filters(file: WeightsFile, name: str, width: int = 1200) -> Image.Image:
    """Returns a mosaic of the filters, enlarged by a whole factor to about `width` pixels."""
    layers = weighted_layers(file.model, len(file.classes))
    convolutions = [layer.name for layer in layers if layer.spec.type == "conv"]
    if name not in convolutions:
        remedy = f"Choose from: {', '.join(convolutions)}." if convolutions else "It has none."
        raise AlexNetError(f"{file.model.name} has no convolution called {name}. {remedy}")

    # Each filter has a scale of its own, with 0 as mid-grey, so that faint ones show their pattern too.
    filters = file.weights[name]["weight"]
    largest = np.abs(filters).max(axis=(1, 2, 3), keepdims=True)
    shades = np.rint(127.5 + 127.5 * filters / np.where(largest > 0, largest, 1)).astype(np.uint8)

    if name == layers[0].name:  # it reads red, green and blue
        tiles, gap = shades.transpose(0, 2, 3, 1), 1
    else:  # a grey tile for each input channel, in a block for each filter
        across = isqrt(shades.shape[1] - 1) + 1
        tiles, gap = np.array([mosaic(channels[..., None], across, 1) for channels in shades]), 2
    across = 16 if len(tiles) >= 64 else 8
    halves = [mosaic(column, across, gap) for column in np.split(tiles, file.model.columns)]
    picture = mosaic(np.array(halves), 1, 3 * gap)
    picture = np.pad(picture, ((gap, gap), (gap, gap), (0, 0)))

    factor = max(1, round(width / picture.shape[1]))
    enlarged = picture.repeat(factor, axis=0).repeat(factor, axis=1)
    return Image.fromarray(enlarged[..., 0] if enlarged.shape[2] == 1 else enlarged)


def colour_shares(filters: NDArray[np.float32], columns: int) -> list[float]:
    """Returns, for each column, the fraction of its squared weights that is lost by making every filter grey.

    Section 6.1 finds that one column turns to colour and the other does not.
    """
    shares = []
    for column in np.split(filters.astype(np.float64), columns):
        colour = column - column.mean(axis=1, keepdims=True)
        shares.append(float((colour**2).sum() / ((column**2).sum() or 1)))
    return shares
