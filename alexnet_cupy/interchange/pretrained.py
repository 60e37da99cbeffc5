"""What `--weights` stands for. ImageNet's weights by name are downloaded and imported once, into the user's cache."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from alexnet_cupy.checkpoint.run_folder import EPOCHS, RunFolder, data_of
from alexnet_cupy.checkpoint.weights_file import read_weights, write_weights
from alexnet_cupy.console import log
from alexnet_cupy.files.download import Remote, cache_folder, fetch
from alexnet_cupy.files.hdf5 import DamagedFileError
from alexnet_cupy.interchange.state_dict import require_pytorch
from alexnet_cupy.models.schema import ModelSpec
from alexnet_cupy.published import IMAGENET

PRETRAINED = {
    # Berkeley's replication of the paper, from the ONNX model zoo.
    "caffe": Remote(
        (
            "https://huggingface.co/onnxmodelzoo/bvlcalexnet-12/resolve/main/bvlcalexnet-12.onnx",
            "https://github.com/onnx/models/raw/main/validated/vision/classification/alexnet/model/bvlcalexnet-12.onnx",
        ),
        "sha256:6b0da9510f27f234ee96a85dc3809dd210150fdefad87f6850f9788513216945",
    ),
    "torchvision": Remote(
        ("https://download.pytorch.org/models/alexnet-owt-7be5be79.pth",),
        "sha256:7be5be791159472b1fbf3c69796f7cb30dca7ad8466c2df70058c37116cdee02",
    ),
}


def file_or_name(weights: Path | None) -> Path:
    """Replaces a run folder, by default `run`, with its best weights. A pretrained net's name wins over a folder."""
    if weights and (str(weights) in PRETRAINED or not weights.is_dir()):
        return weights
    return RunFolder(weights or Path("run")).weights()


def default_data(*weights: Path | None) -> Path:
    folders = (file.parent for file in map(file_or_name, weights) if file.is_file())
    return data_of([at.parent if at.name == EPOCHS and not RunFolder(at).files() else at for at in folders])


def locate(weights: Path | None) -> Path:
    """Returns the file that `--weights` or `--init` stands for. A local file wins over a pretrained net's name."""
    if (name := str(weights := file_or_name(weights))) not in PRETRAINED or weights.is_file():
        return weights
    for path in (cache_folder("weights") / f"{name}{suffix}.h5" for suffix in ("", "-2")):  # the first may be unusable
        if not path.exists():
            break
        with suppress(DamagedFileError):
            if (model := read_weights(path, with_weights=False).model) == _as_trained(model, name):
                return path

    from alexnet_cupy.interchange.importing import import_weights  # slow to import

    remote = PRETRAINED[name]
    if not (is_onnx := remote.file_name.endswith(".onnx")):
        require_pytorch(f"{name}'s weights", "or take the name caffe, which does not")
    source = fetch(remote, path.parent)
    log.info("Importing it, once, as %s.", path)
    file = import_weights(source, IMAGENET, name if is_onnx else None)
    write_weights(path, replace(file, model=_as_trained(file.model, name)))
    return path


def _as_trained(model: ModelSpec, name: str) -> ModelSpec:
    """Gives Berkeley's net the maps of 55, 27 and 13 that it was trained with, by padding as `alexnet.toml` does.

    It was trained on 227 pixels. The zoo's graph takes 224 and does not pad, so its maps are 54, 26 and 12 wide.
    """
    first, *others = model.layers
    if name == "caffe":
        first = first.model_copy(update={"padding": (0, 3, 0, 3)})
    return model.model_copy(update={"name": name, "layers": (first, *others)})
