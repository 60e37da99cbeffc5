"""`show maps`: one photo, forward through the net."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from alexnet_cupy.figures.maps import Journey, Seen
from alexnet_cupy.inference.probe import Probe
from alexnet_cupy.inference.scoring import best_guesses


def follow(probe: Probe, name: str, square: NDArray[np.uint8], layer: str | None = None) -> Journey:
    stages = probe.stages if layer is None else [probe.stage_called(layer)]
    *maps, logits = probe.maps(square[None], [*stages, probe.stages[-1]])
    (labels,), (probabilities,) = best_guesses(softmax(logits.reshape(1, -1), axis=1), 5)
    guesses = [(probe.short_names[label], float(share)) for label, share in zip(labels, probabilities, strict=True)]
    seen = [Seen(stage, own[0]) for stage, own in zip(stages, maps, strict=True)]
    class_names = probe.short_names if stages == probe.stages[-1:] else []
    return Journey(name, probe.title, probe.model.columns, probe.centre(square), seen, guesses, class_names)
