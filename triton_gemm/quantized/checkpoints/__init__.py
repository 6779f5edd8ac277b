"""Reading GPTQ, AWQ and compressed-tensors checkpoints into a model."""

from triton_gemm.quantized.checkpoints.loading import load_quantized

__all__ = ["load_quantized"]
