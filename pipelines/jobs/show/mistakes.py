"""`show mistakes`: every photo's guess and loss, with the centre crop."""

from collections import Counter
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

from alexnet_cupy.figures.mistakes import PHOTOS, Mistake, Mistakes
from alexnet_cupy.inference.classifier import Classifier
from alexnet_cupy.pipelines.feeds.pillow_feed import in_order
from alexnet_cupy.pipelines.jobs.evaluate import own_classes_first
from alexnet_cupy.pipelines.prepared.split import Split, require_fit
from alexnet_cupy.progress import ShowProgress


def find_mistakes(
    classifier: Classifier, split: Split, show_progress: ShowProgress, top: int = PHOTOS, photos: Path | None = None
) -> Mistakes:
    """`photos` is the folder that the images lie in, if that is known."""
    order = own_classes_first(classifier.classes, split.classes)
    require_fit(classifier.model, split)
    batches, done = [], 0
    for squares in in_order(split, classifier.batch_size):
        # From the logits, since the worst photos' probabilities may all round to zero.
        logs = log_softmax(classifier.logits(squares), axis=1).take(order, axis=1)
        own = logs[np.arange(len(logs)), split.labels[done : done + len(logs)]]
        batches.append((0 - own, logs.argmax(axis=1), np.exp(logs.max(axis=1))))
        show_progress(done := done + len(logs), len(split), "")
    losses, guesses, probabilities = map(np.concatenate, zip(*batches, strict=True))

    names = [*split.short_names, *(classifier.short_names[place] for place in order[len(split.classes) :])]
    worst = [
        Mistake(
            str(photos / split.paths[row]) if photos else split.paths[row],
            names[split.labels[row]],
            names[guesses[row]],
            float(probabilities[row]),
            float(losses[row]),
            split.image(row) if rank < PHOTOS else None,
        )
        for rank, row in enumerate(np.argsort(-losses, kind="stable")[:top])
    ]
    return Mistakes(
        names, len(split.classes), Counter(zip(split.labels.tolist(), guesses.tolist(), strict=True)), worst
    )
