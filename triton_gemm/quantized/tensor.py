"""`tg.QuantizedTensor`: a weight that looks dense to PyTorch, and multiplies as its codes."""

from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from triton_gemm import modes
from triton_gemm.core.call import Call
from triton_gemm.formats.packed import SCALE_DTYPES
from triton_gemm.internals import torch_internals
from triton_gemm.quantized import products, storage
from triton_gemm.quantized.storage import Header, Storage

FORMAT_VERSION = 1
_TENSORS = Storage._fields[1:]
aten = torch.ops.aten


class QuantizedTensor(Tensor):
    """A frozen weight of shape (N, K), from `tg.quantize`. Its `dtype` is that of its values.

    `F.linear`, `tg.linear` and `tg.gated_linear` multiply it as it is stored. `.to()`, `.clone()`
    and `.detach()` keep it quantised. Any other operator reads a dequantised copy.
    """

    header: Header
    codes: Tensor
    scales: Tensor | None
    order: Tensor | None

    @staticmethod
    def __new__(cls: Any, stored: Storage) -> "QuantizedTensor":
        header = stored.header
        return torch_internals.make_wrapper_subclass(
            cls, (header.n, header.k), dtype=header.dtype, device=stored.codes.device
        )

    def __init__(self, stored: Storage) -> None:
        self.header, self.codes, self.scales, self.order = stored

    @classmethod
    def from_codes(
        cls, codes: Tensor, scales: Tensor, zeros: Tensor | None = None, *,
        group_size: int | None = None, order: Tensor | None = None, activations: str | None = None,
    ) -> "QuantizedTensor":  # fmt: skip
        """The weight `(codes - zeros) * scales`, in the dtype of `scales`.

        Args:
            codes: (N, K): uint8 from 0 to 15 for int4, or int8, or float8_e4m3fn.
            scales: A column for each group along K, or one column if `group_size` is None.
            zeros: int4's zero points, as uint8 of the shape of `scales`. None means 8.
            order: Column j of `codes` is column `order[j]` of the weight.
        """
        stored = storage.from_codes(
            codes, scales, zeros,
            group_size=group_size, order=order, activations=activations, dtype=scales.dtype,
        )  # fmt: skip
        return cls(stored)

    @property
    def format(self) -> str:
        return self.header.format

    @property
    def group_size(self) -> int | None:
        return self.header.group_size

    @property
    def activations(self) -> str | None:
        return self.header.activations

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """As it is stored."""
        return sum(x.nbytes for x in storage_of(self)[1:] if x is not None)

    def dequantize(self) -> Tensor:
        return storage_of(self).dequantize()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        words = [repr(self.format), f"shape={tuple(self.shape)}", f"group_size={self.group_size}"]
        words += [f"activations={self.activations!r}"] * bool(self.activations)
        words += [f"dtype={self.dtype}", f"device='{self.device}'"]
        return f"QuantizedTensor({', '.join(words)})"

    def __format__(self, spec: str) -> str:
        return format(repr(self), spec)

    def __setitem__(self, index: Any, value: Any) -> None:
        raise _frozen("assignment")

    def __setattr__(self, name: str, value: Any) -> None:
        """torch's own `.data =` would change the shape and dtype, and leave the codes."""
        if name != "data":
            return super().__setattr__(name, value)
        if not isinstance(value, Tensor):
            raise TypeError(f"data must be a tensor, but got {type(value).__name__}")
        other = value.detach()
        if isinstance(self, torch.nn.Parameter):
            other = torch.nn.Parameter(other)
        return torch.utils.swap_tensors(self, other.requires_grad_(self.requires_grad))

    def share_memory_(self) -> "QuantizedTensor":
        storage_of(self).map(Tensor.share_memory_)
        return self

    def is_shared(self) -> bool:
        return self.codes.is_shared()

    def storage(self) -> NoReturn:
        raise RuntimeError(
            "a QuantizedTensor is not one run of memory, so safetensors and save_pretrained cannot "
            "hold it. Use torch.save(model.state_dict(), path)"
        )

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        fields = {name: getattr(self, name) for name in _TENSORS} | self.header._asdict()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return restore, ({"version": FORMAT_VERSION, "is_parameter": is_parameter, **fields},)

    def __tensor_flatten__(self) -> tuple[list[str], Header]:
        return [name for name in _TENSORS if getattr(self, name) is not None], self.header

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], header: Header, *_: Any) -> Tensor:
        return QuantizedTensor(Storage(header, **tensors))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear:
            return _linear(*args, **kwargs or {})
        with torch_internals.without_subclass_functions():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func in (aten.detach.default, aten.alias.default):
            with _like_its_base(args[0]):
                return cls(storage_of(args[0]).map(func))
        if _transposes(func, *args[1:]):
            with _like_its_base(args[0]):
                return TransposedWeight(cls(storage_of(args[0]).map(aten.detach.default)))
        if func is aten.clone.default:
            return cls(storage_of(args[0]).map(func))
        if func is aten._to_copy.default:
            return _moved(args[0], **kwargs)
        if func is aten.empty_like.default and kwargs.get("dtype") in (None, args[0].dtype):
            return _empty_like(args[0], kwargs.get("device"))
        if func is aten.copy_.default and isinstance(args[0], cls):
            return _copy(*args[:2])
        if func in (aten.to.dtype, aten.to.device, aten.to.dtype_layout):  # in inference mode
            return func.decompose(*args, **kwargs)
        return _on_dequantized_copies(cls, func, args, kwargs)


class TransposedWeight(Tensor):
    """`weight.T`, which lets `tg.fuse` find the weight. Any operator reads a dequantised copy."""

    weight: QuantizedTensor
    stands_for_its_clone = True  # so `tg.matmul` does not leave it to torch
    __torch_function__ = torch_internals.no_torch_function

    @staticmethod
    def __new__(cls: Any, weight: QuantizedTensor) -> "TransposedWeight":
        n, k = weight.shape
        return torch_internals.make_wrapper_subclass(
            cls, (k, n), (1, k), dtype=weight.dtype, device=weight.device
        )

    def __init__(self, weight: QuantizedTensor) -> None:
        self.weight = weight

    def dequantize(self) -> Tensor:
        return self.weight.dequantize().T

    def tolist(self) -> list[Any]:
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.dequantize().numpy(force=force)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"{self.weight!r}.T"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It is saved as its values."""
        return self.dequantize().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.dequantize()

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["weight"], None

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, QuantizedTensor], *_: Any) -> Tensor:
        return TransposedWeight(tensors["weight"])

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in (aten.detach.default, aten.alias.default):
            with _like_its_base(args[0]):
                return cls(args[0].weight)
        return _on_dequantized_copies(cls, func, args, kwargs or {})


def _transposes(func: Any, *arguments: Any) -> bool:
    """`.T` and `.mT` arrive as themselves only in inference mode."""
    if func is aten.permute.default:
        return list(arguments[0]) == [1, 0]
    if func is aten.transpose.int:
        return arguments in ((0, 1), (1, 0), (-2, -1), (-1, -2))
    return func in (aten.t.default, aten.numpy_T.default, aten.mT.default)


def _on_dequantized_copies(cls: Any, func: Any, args: Any, kwargs: Any) -> Any:
    if any(isinstance(x, cls) for x in torch_internals.written_by(func, args, kwargs)):
        raise _frozen(func)
    with _like_its_base(args[0]) if func.is_view else nullcontext():
        args, kwargs = torch_internals.tree_map_only(cls, cls.dequantize, (args, kwargs))
        return func(*args, **kwargs)


def _like_its_base(base: Tensor) -> torch.inference_mode:
    """A view must be an inference tensor exactly if its base is one."""
    return torch.inference_mode(base.is_inference())


def _frozen(writer: object) -> RuntimeError:
    return RuntimeError(
        f"a QuantizedTensor is frozen, so {writer} cannot write to it. "
        "Change the result of .dequantize(), and quantise that"
    )


def storage_of(weight: QuantizedTensor) -> Storage:
    """Dynamo would not trace it as a method."""
    return Storage(weight.header, weight.codes, weight.scales, weight.order)


def multiply(call: Call) -> Tensor:
    """For a layer's call of which a weight is quantised."""
    result = products.multiply(with_storages(call))
    if not torch.is_grad_enabled():
        return result
    for weight in call.tensors[1 : 2 + len(call.epilogue.weights)]:
        if isinstance(weight, QuantizedTensor) and weight.requires_grad:
            result = _RefuseToTrain.apply(result, weight)
    return result


class _RefuseToTrain(torch.autograd.Function):
    """Not until backward, since `load_state_dict(assign=True)` sets `requires_grad` unasked."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, weight: Tensor) -> Tensor:
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> NoReturn:
        raise RuntimeError(
            "a QuantizedTensor has requires_grad=True, but it cannot be trained. Call its "
            "requires_grad_(False), or keep its layer dense with quantize_(..., skip=...)"
        )


def with_storages(call: Call) -> Call:
    x, weight, *others = call.tensors
    x = x.dequantize() if isinstance(x, QuantizedTensor) else x
    if call.epilogue.weights and isinstance(others[0], QuantizedTensor):
        others[0] = storage_of(others[0])
    weight = storage_of(weight) if isinstance(weight, QuantizedTensor) else weight
    return tuple.__new__(Call, ((x, weight, *others), *call[1:]))


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not isinstance(weight, QuantizedTensor):
        with torch_internals.without_subclass_functions():
            return functional.linear(input, weight, bias)
    return multiply(Call.fused(input, weight, bias, op="linear", mode=modes.active))


def _moved(
    weight: QuantizedTensor, dtype: torch.dtype | None = None, device: Any = None,
    non_blocking: bool = False, **_: Any,
) -> Tensor:  # fmt: skip
    """Another 16- or 32-bit dtype changes only what the codes are unpacked to."""
    stored = storage_of(weight).map(lambda x: x.to(device, non_blocking=non_blocking, copy=True))
    if dtype is not None and dtype not in SCALE_DTYPES.values():
        return stored.dequantize().to(dtype)
    return QuantizedTensor(
        stored._replace(header=stored.header._replace(dtype=dtype or weight.dtype))
    )


def _empty_like(weight: QuantizedTensor, device: Any) -> QuantizedTensor:
    """As `Module.to_empty` does. Zeros, since `order` is used as an index."""
    return QuantizedTensor(storage_of(weight).map(lambda x: torch.zeros_like(x, device=device)))


def _copy(target: QuantizedTensor, source: Tensor) -> Tensor:
    """As `load_state_dict` does."""

    def outline(x: QuantizedTensor) -> tuple[Any, ...]:
        return x.header._replace(dtype=target.dtype), x.order is None

    if not (isinstance(source, QuantizedTensor) and outline(source) == outline(target)):
        got = _described(source) if isinstance(source, QuantizedTensor) else "a dense tensor"
        raise RuntimeError(
            f"{_described(target)} can only be overwritten by one that was quantised alike, "
            f"but got {got}. To load it anyway, use load_state_dict(..., assign=True)"
        )
    for x, y in zip(storage_of(target)[1:], storage_of(source)[1:], strict=True):
        if x is not None and y is not None:
            x.copy_(y)
    return target


def _described(weight: QuantizedTensor) -> str:
    order = "" if weight.order is None else " and activation order"
    return f"{weight} with {weight.header.scale_dtype} scales{order}"


def restore(saved: dict[str, Any]) -> Tensor:
    """Saved files name this function, so it must stay in this module."""
    if saved["version"] > FORMAT_VERSION:
        raise ValueError(
            f"this QuantizedTensor was saved in version {saved['version']} of its format, and this "
            f"release reads up to version {FORMAT_VERSION}. Upgrade triton_gemm"
        )
    header = Header(*(saved[name] for name in Header._fields))
    stored = Storage(header, *(saved[name] for name in _TENSORS))
    stored.check()
    weight = QuantizedTensor(stored.map(Tensor.contiguous))
    return torch.nn.Parameter(weight, requires_grad=False) if saved["is_parameter"] else weight


torch.serialization.add_safe_globals([restore])
