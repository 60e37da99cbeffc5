"""Other tools' formats: torchvision's weights in; ONNX and safetensors out."""
