"""`show mistakes`: every photo's guess and loss, with the centre crop."""

from collections import Counter

import numpy as np
from scipy.special import log_softmax

from alexnet_cupy.figures.mistakes import PHOTOS, Mistake, Mistakes
from alexnet_cupy.inference.classifier import Classifier
from alexnet_cupy.pipelines.jobs.data import Batches
from alexnet_cupy.pipelines.jobs.evaluate import own_classes_first
from alexnet_cupy.pipelines.prepared.split import require_fit


def find_mistakes(classifier: Classifier, batches: Batches, top: int = PHOTOS) -> Mistakes:
    """The paths are within the data."""
    split = batches.images
    order = own_classes_first(classifier.classes, split.classes)
    require_fit(classifier.model, split)
    results = []
    for rows, squares in batches:
        # From the logits, since the worst photos' probabilities may all round to zero.
        logs = log_softmax(classifier.logits(squares), axis=1).take(order, axis=1)
        own = logs[np.arange(len(logs)), split.labels[rows]]
        results.append((0 - own, logs.argmax(axis=1), np.exp(logs.max(axis=1))))
    losses, guesses, probabilities = map(np.concatenate, zip(*results, strict=True))
    rows, labels = batches.rows, split.labels[batches.rows]

    names = [*split.short_names, *(classifier.short_names[place] for place in order[len(split.classes) :])]
    worst = [
        Mistake(
            split.paths[rows[place]],
            names[labels[place]],
            names[guesses[place]],
            float(probabilities[place]),
            float(losses[place]),
            split.image(rows[place]) if rank < PHOTOS else None,
        )
        for rank, place in enumerate(np.argsort(-losses, kind="stable")[:top])
    ]
    return Mistakes(names, len(split.classes), Counter(zip(labels.tolist(), guesses.tolist(), strict=True)), worst)
