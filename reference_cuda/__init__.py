"""A ladder of raw CUDA kernels for C = alpha A B + beta C in row-major float32.

Each file in kernels/ adds one technique; docs/internals/cuda-ladder.md shows what each buys. The
names in `__all__` are the public interface.
"""

import torch

from reference_cuda.library import entry_point

__all__ = ["sgemm", "variants"]

_VARIANTS = (
    "naive",
    "coalesced",
    "shared_tiles",
    "register_tiles",
    "vectorized",
    "padded",
    "swizzled",
    "warp_tiles",
    "pipeline_1",
    "pipeline_2",
    "pipeline_3",
    "pipeline_4",
    "double_buffered",
)
_MAX_SIZE = 2**31 - 1  # sizes are 32 bits wide, as in cuBLAS's sgemm; offsets are 64


def variants() -> list[str]:
    """The names that `sgemm` takes, from the lowest rung to the highest."""
    return list(_VARIANTS)


def sgemm(
    name: str,
    a: torch.Tensor,
    b: torch.Tensor,
    c: torch.Tensor | None = None,
    alpha: float = 1,
    beta: float = 0,
) -> torch.Tensor:
    """Set `c` to `alpha * a @ b + beta * c` with the rung `name`, and return it.

    All are contiguous float32 matrices on one GPU. With `beta` 0, `c` is not read, and may be
    None to get a new tensor. The first call builds the kernels, which takes the CUDA toolkit.
    """
    if name not in _VARIANTS:
        raise ValueError(f"there is no rung {name!r}; choose from {', '.join(_VARIANTS)}")
    if c is None and beta != 0:
        raise ValueError(f"beta is {beta}, so sgemm needs a c to scale")
    _check({"a": a, "b": b} | ({} if c is None else {"c": c}))
    (m, k), n = a.shape, b.shape[1]
    major, minor = torch.cuda.get_device_capability(a.device)
    launch = entry_point(name, 10 * major + minor)

    if c is None:
        c = a.new_empty(m, n)
    torch.autograd.graph.increment_version(c)
    with torch.cuda.device(a.device):
        stream = torch.cuda.current_stream().cuda_stream
        error = launch(a.data_ptr(), b.data_ptr(), c.data_ptr(), m, n, k, alpha, beta, stream)
    if error:
        raise RuntimeError(f"rung {name} did not launch at {m}x{n}x{k}: {error.decode()}")
    return c


def _check(matrices: dict[str, torch.Tensor]) -> None:
    for name, x in matrices.items():
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, but is {type(x).__name__}")
        if x.dtype != torch.float32:
            raise TypeError(f"the ladder takes float32, but {name} is {x.dtype}")
        if x.layout != torch.strided or x.is_neg():
            raise ValueError(f"{name} must be a plain dense tensor, not sparse or lazily negated")
        if x.dim() != 2 or max(x.shape) > _MAX_SIZE:
            raise ValueError(f"{name} must be a matrix with sides under 2^31: {tuple(x.shape)}")
        if not x.is_contiguous():
            raise ValueError(
                f"the ladder takes contiguous row-major matrices, but {name} has shape "
                f"{tuple(x.shape)} and strides {x.stride()}; pass {name}.contiguous()"
            )
        if x.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(f"the ladder has no gradients, but {name} requires grad")

    a, b, c = matrices["a"], matrices["b"], matrices.get("c")
    if a.shape[1] != b.shape[0] or (c is not None and c.shape != (a.shape[0], b.shape[1])):
        shapes = ", ".join(f"{name} is {tuple(x.shape)}" for name, x in matrices.items())
        raise ValueError(f"sgemm needs a (M, K), b (K, N) and c (M, N), but {shapes}")
    if c is not None and any(_overlap(c, operand) for operand in (a, b)):
        raise ValueError("c shares memory with a or b, which it would overwrite while in use")
    if not a.is_cuda or any(x.device != a.device for x in matrices.values()):
        devices = ", ".join(f"{name} is on {x.device}" for name, x in matrices.items())
        raise ValueError(f"sgemm needs its tensors on one GPU, but {devices}")


def _overlap(x: torch.Tensor, y: torch.Tensor) -> bool:
    end = min(x.data_ptr() + x.nbytes, y.data_ptr() + y.nbytes)
    return x.device == y.device and max(x.data_ptr(), y.data_ptr()) < end
