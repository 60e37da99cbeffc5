"""Pretrained ImageNet weights by name. Each is downloaded and imported once, into the user's cache."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from alexnet_cupy.checkpoint.weights_file import default_weights_path, read_weights, write_weights
from alexnet_cupy.files.download import Remote, cache_folder, fetch
from alexnet_cupy.files.hdf5 import DamagedFileError

log = logging.getLogger(__name__)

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


def locate(weights: Path | None) -> Path:
    """Returns the file that `--weights` or `--init` stands for. A local file wins over a pretrained net's name."""
    if weights is None:
        return default_weights_path()
    if (name := str(weights)) not in PRETRAINED or weights.is_file():
        return weights
    if (path := cache_folder("weights") / f"{name}.h5").exists():
        with suppress(DamagedFileError):
            read_weights(path, with_weights=False)
            return path

    from alexnet_cupy.interchange.importing import IMAGENET, import_weights, require_pytorch  # slow to import

    remote = PRETRAINED[name]
    if not (is_onnx := remote.file_name.endswith(".onnx")):
        require_pytorch(f"{name}'s weights", "or take the name caffe, which does not")
    source = fetch(remote, path.parent)
    log.info("Importing it, once, as %s.", path)
    file = import_weights(source, IMAGENET, name if is_onnx else None)
    write_weights(path, replace(file, model=file.model.model_copy(update={"name": name})))
    return path
