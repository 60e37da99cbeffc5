"""Small models that between them use every layer, option and odd shape that the schema allows."""

from alexnet_cupy.models.reading import ablate, validate_model
from tests.nets import TINY


def _model(name, columns, size, crop, *layers, **training):
    last = {"type": "dense", "name": "last", "activation": "none", "weight_std": 0.3}
    layers = [
        layer | {"name": f"layer{n}", "weight_std": "he"} if "weights" in layer else layer
        for n, layer in enumerate(layers)
    ]
    table = {
        "name": name,
        "columns": columns,
        "input": {"size": size, "crop": crop, "scale": [0.01, 0.02, 0.015]},
        "layers": [*({key: value for key, value in layer.items() if key != "weights"} for layer in layers), last],
        "training": training,
    }
    return validate_model(table, name)


def _conv(filters, kernel, **options):
    return {"type": "conv", "weights": True, "filters": filters, "kernel": kernel, "bias": 0.1, **options}


def _pool(kind, kernel, stride, **options):
    return {"type": f"{kind}_pool", "kernel": kernel, "stride": stride, **options}


STRONG_LRN = {"type": "lrn", "k": 1, "alpha": 2.0}

ODD = _model(
    "odd", 2, 20, 17,
    _conv(6, 4, stride=3, padding=[1, 2, 0, 3], rounding="ceil"),
    STRONG_LRN | {"n": 9, "beta": 0.6},
    _conv(10, 3, padding=[0, 2, 2, 1], reads="own", weight_decay=0.1),
    _pool("max", 3, 2, padding=1, rounding="ceil"),
    STRONG_LRN,
    {"type": "dropout", "probability": 0.3, "rescale": "training"},
    _conv(12, 3, stride=2, padding=1),
    {"type": "dense", "weights": True, "units": 18, "activation": "tanh"},
    STRONG_LRN | {"n": 3},
)  # fmt: skip

LOCAL = _model(
    "local", 2, 12, 10,
    _conv(8, 3, padding=1, activation="tanh"),
    _pool("average", 3, 2, padding=[1, 0, 0, 1], rounding="ceil"),
    _conv(4, 3, padding=1, type="local", reads="own"),
    _pool("max", 2, 1),
    _conv(6, 2, type="local"),
)  # fmt: skip

ONE_COLUMN = _model("one-column", 1, 9, 9, _conv(5, 2, stride=2), _conv(3, 1), _conv(8, 4), STRONG_LRN)

# The columns meet only at the last layer.
LATE_MEETING = _model("late-meeting", 2, 10, 8, _conv(16, 3), _conv(16, 3, reads="own"))

# Every specialised kernel, on shapes that leave tiles, quads and warps part empty: three packs of channels to a column,
# a padded input, lopsided padding, and a last window that overhangs.
TILED = _model(
    "tiled", 2, 60, 55,
    _conv(48, 4, stride=2, padding=[3, 0, 1, 3]),
    STRONG_LRN | {"alpha": 0.2},
    _pool("max", 3, 2),
    _conv(32, 3, padding=[0, 1, 2, 0], reads="own"),
    _conv(32, 2, padding=[1, 0, 0, 1], reads="own"),
    STRONG_LRN | {"n": 9, "alpha": 0.2},
    _pool("max", 3, 2, rounding="ceil"),
)  # fmt: skip

# Batch normalisation after each kind of layer, in groups that leave the last one short; and a smoothed loss.
NORM = {"type": "batch_norm"}
NORMALISED = _model(
    "normalised", 2, 18, 16,
    _conv(16, 3, activation="none"),
    NORM | {"activation": "relu", "averaging_rate": 0.3},
    _pool("max", 3, 2),
    _conv(16, 2),
    NORM,
    _conv(12, 3, padding=1, reads="own", activation="none"),
    NORM | {"activation": "sigmoid"},
    STRONG_LRN,
    {"type": "dense", "weights": True, "units": 10, "activation": "none"},
    NORM | {"activation": "tanh", "epsilon": 0.5},  # over two images, a small one leaves only rounding as gradient
    batch_norm_group=3, label_smoothing=0.2,
)  # fmt: skip

# Normalisation across both columns, as in Caffe: before pooling, after it, and as the last hidden layer.
ACROSS = _model(
    "across", 2, 14, 13,
    _conv(16, 3),
    STRONG_LRN | {"reads": "all", "alpha": 0.2},
    _pool("max", 3, 2),
    _conv(8, 2, reads="own", activation="sigmoid"),
    _pool("average", 2, 1),
    STRONG_LRN | {"reads": "all"},
)  # fmt: skip

# For Winograd's convolution: both filter sizes, as the first layer, in groups, before batch normalisation, with
# lopsided padding, and on maps that leave the last tiles part empty.
TRANSFORMED = _model(
    "transformed", 2, 16, 15,
    _conv(8, 3, padding=[1, 0, 2, 1]),
    _conv(12, 5, padding=[2, 1, 0, 4], reads="own"),
    _pool("max", 2, 2),
    _conv(6, 3, padding=1, reads="own", activation="none"),
    NORM | {"activation": "relu"},
    _conv(10, 3),
)  # fmt: skip

# No ReLU and no maximum, so rounding cannot send a gradient elsewhere.
SMOOTH = ablate(TINY, activation="tanh").model_copy(update={"name": "smooth"})
SMOOTH = SMOOTH.model_copy(
    update={
        "layers": tuple(
            layer.model_copy(update={"type": "average_pool"}) if layer.type == "max_pool" else layer
            for layer in SMOOTH.layers
        )
    }
)

ZOO = {model.name: model for model in (TINY, ODD, LOCAL, ONE_COLUMN, LATE_MEETING, TILED, NORMALISED, ACROSS)}


def unused_operations(model, precision):
    """By a step on two devices."""
    norms = {
        "image_moments",
        "group_moments",
        "batch_norm_forward",
        "batch_norm_backward_sums",
        "batch_norm_backward",
        "update_running_average",
    }
    unused = {"dropout"} if model is NORMALISED else norms
    return unused if precision == "fp16" else unused | {"flag_overflow", "adjust_loss_scale"}
