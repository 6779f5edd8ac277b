"""The private names of torch that the package uses. Any release of torch may change them.

Where a public way exists, it takes a missing name's place, and is slower on the host. Otherwise
the calls that need the name raise an error that gives it. Importing the package always works.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pkgutil import resolve_name
from typing import Any, NoReturn, TypeVar

import torch
from torch.autograd import forward_ad

_Function = TypeVar("_Function", bound=Callable[..., Any])
_NO_PUBLIC_WAY = object()

missing: list[str] = []  # the tests require this to be empty


def _find(name: str, public: object = _NO_PUBLIC_WAY) -> Any:
    def refuse(*_: object) -> NoReturn:
        raise RuntimeError(
            f"this call needs {name.replace(':', '.')}, which torch {torch.__version__} lacks. "
            "Upgrade triton_gemm, or use an earlier torch"
        )

    try:
        return resolve_name(name)
    except (ImportError, AttributeError):
        missing.append(name)
        return refuse if public is _NO_PUBLIC_WAY else public


# The device and its stream.
current_device = _find("torch._C:_cuda_getDevice", torch.cuda.current_device)
current_stream = _find(
    "torch._C:_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
is_capturing = _find(
    "torch._C:_cuda_isCurrentStreamCapturing", torch.cuda.is_current_stream_capturing
)
# Inductor's allocation skips argument parsing and dispatch, which are half of the time.
empty_on_current_device = _find(
    "torch._C:_dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)

# Settings and modes.
is_deterministic = _find(
    "torch._C:_get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled
)
is_any_autocast_enabled = _find(
    "torch._C:_is_any_autocast_enabled",
    lambda: torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"),
)
is_transforming = _find("torch._C:_are_functorch_transforms_active")
is_jit_tracing = _find("torch._C:_is_tracing", lambda: False)  # torch is dropping TorchScript
count_dispatch_modes = _find("torch._C:_len_torch_dispatch_stack")
_ModeKey = _find("torch._C:_TorchDispatchModeKey")
_dispatch_mode = _find("torch._C:_get_dispatch_mode")
without_function_modes = _find("torch._C:DisableTorchFunction")
without_dispatch_modes = _find("torch._C:_DisableTorchDispatch")
# The modes of selective checkpointing's forward pass and of its recompute.
checkpoint_modes = (
    _find("torch.utils.checkpoint:_CachingTorchDispatchMode", None),
    _find("torch.utils.checkpoint:_CachedTorchDispatchMode", None),
)

# Tensors.
has_storage = _find("torch._C:_has_storage")
is_zero_tensor = _find("torch:Tensor._is_zerotensor")
is_view = _find("torch:Tensor._is_view")
_version = _find("torch:Tensor._version")
no_torch_function = _find("torch._C:_disabled_torch_function_impl", None)
FakeTensor = _find("torch._subclasses:FakeTensor")
TensorGuards = _find("torch._C:_dynamo.guards.TensorGuards", None)

# Autograd.
any_requires_grad = _find(
    "torch._C:_any_requires_grad",
    lambda *values: any(getattr(x, "requires_grad", False) for x in values),
)
below_autograd = _find("torch._C:_AutoDispatchBelowAutograd")
below_view_tracking = _find("torch._C:_AutoDispatchBelowADInplaceOrView")
is_forward_grad_enabled = _find("torch._C:_is_fwd_grad_enabled")
set_forward_grad_enabled = _find("torch.autograd.forward_ad:_set_fwd_grad_enabled")
_find("torch.autograd.forward_ad:_current_level")  # it changes, so it is read where it is needed
SingleLevelFunction = _find("torch.autograd.function:_SingleLevelFunction", torch.autograd.Function)
allowing_single_level_functions = _find(
    "torch._functorch.utils:enable_single_level_autograd_function", nullcontext
)
compiled_autograd_key = _find("torch.autograd:Function._compiled_autograd_key")

# The dispatcher and the compiler.
keys_after = _find("torch._C:_dispatch_keyset_full_after")
remove_kernels = _find("torch.library:Library._destroy")
disable_dynamo = _find("torch:_disable_dynamo", torch.compiler.disable)  # this imports no Dynamo
compilers_context = _find("torch._guards:TracingContext.try_get")
_frames = [
    _find(f"torch._C:_dynamo.eval_frame.{name}", None)
    for name in ("_FrameAction", "_FrameExecStrategy", "set_code_exec_strategy")
]


def is_in_dual_level() -> bool:
    return forward_ad._current_level >= 0


@contextmanager
def in_dual_level() -> Iterator[None]:
    """Tells Python of a level that is open already, in C++ alone."""
    forward_ad._current_level = 0
    try:
        yield
    finally:
        forward_ad._current_level = -1


def has_tracing_mode() -> bool:
    return any(map(_dispatch_mode, (_ModeKey.FAKE, _ModeKey.PROXY, _ModeKey.FUNCTIONAL)))


def version_of(tensor: torch.Tensor) -> int:
    """It grows with each update in place."""
    return _version.__get__(tensor)


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def run_while_tracing(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compiled(function: _Function) -> _Function:
    """Dynamo starts no graph in it, or in what it calls. Unlike a wrapper, this costs no time."""
    if not all(_frames):
        return torch.compiler.disable(function)
    action, strategy, set_strategy = _frames
    set_strategy(function.__code__, strategy(action.SKIP, action.SKIP))
    return function
