"""The paper's ablations, as edits to a model: `--without` and `--activation`."""

from collections.abc import Collection

from alexnet_cupy.models.schema import Activation, LayerSpec, ModelSpec, NamedSpec, PoolSpec


def ablate(model: ModelSpec, without: Collection[str] = (), activation: Activation | None = None) -> ModelSpec:
    def edit(layer: LayerSpec) -> LayerSpec:
        if "overlap" in without and isinstance(layer, PoolSpec) and layer.kernel > layer.stride:
            # Section 3.4 compares z = 3, s = 2 with z = 2, s = 2.
            padding = tuple(min(edge, layer.stride - 1) for edge in layer.edges)
            return layer.model_copy(update={"kernel": layer.stride, "padding": padding})
        if activation and isinstance(layer, NamedSpec) and layer.activation != "none":
            return layer.model_copy(update={"activation": activation})
        return layer

    training = model.training
    if "lighting" in without:
        training = training.model_copy(update={"lighting": "none"})
    training = training.model_copy(update={idea: False for idea in ("crops", "mirrors") if idea in without})
    layers = tuple(edit(layer) for layer in model.layers if layer.type not in without)
    return model.model_copy(update={"layers": layers, "training": training})


def with_mirrors(model: ModelSpec, mirrors: bool) -> ModelSpec:
    return model.model_copy(update={"training": model.training.model_copy(update={"mirrors": mirrors})})
