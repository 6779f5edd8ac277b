"""Where a product meets the rest of PyTorch: autograd, autocast, tracing and tensor subclasses."""

# Importing these registers the operators, and their rules for vmap and selective checkpointing.
from triton_gemm.ops import batching, checkpointing  # noqa: F401
