"""The forms that `pytorch_peer.py` can time. They are named here so that choosing among them loads no PyTorch."""

FP32_CPU_FORMS = ("eager", "eager-matmul-lrn", "eager-contiguous", "compiled", "compiled-matmul-lrn")
BF16_CPU_FORMS = ("eager-bf16", "eager-matmul-lrn-bf16", "compiled-bf16")
GPU_FORMS = ("eager", "eager-matmul-lrn", "compiled")
