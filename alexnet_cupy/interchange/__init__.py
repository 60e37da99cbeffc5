"""Other tools' formats: importing and exporting ONNX, safetensors and torchvision's weights."""
