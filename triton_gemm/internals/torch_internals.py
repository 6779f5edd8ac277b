"""The private names of torch that the package uses. Any release of torch may change them.

Where a public way exists, it takes a missing name's place, and is slower on the host. Otherwise
the calls that need the name raise an error that gives it. Importing the package always works.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from triton_gemm.internals.lookup import find

_Function = TypeVar("_Function", bound=Callable[..., Any])

# The device and its stream.
current_device = find("torch._C:_cuda_getDevice", torch.cuda.current_device)
current_stream = find(
    "torch._C:_cuda_getCurrentRawStream",
    lambda index: torch.cuda.current_stream(index).cuda_stream,
)
is_capturing = find(
    "torch._C:_cuda_isCurrentStreamCapturing", torch.cuda.is_current_stream_capturing
)
# Inductor's allocation skips argument parsing and dispatch, which are half of the time.
empty_on_current_device = find(
    "torch._C:_dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)

# Settings and modes.
is_deterministic = find(
    "torch._C:_get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled
)
is_any_autocast_enabled = find(
    "torch._C:_is_any_autocast_enabled",
    lambda: torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"),
)
fp32_precision = find(
    "torch._C:_get_fp32_precision_getter", lambda *_: torch.backends.cuda.matmul.fp32_precision
)
is_transforming = find("torch._C:_are_functorch_transforms_active")
is_jit_tracing = find("torch._C:_is_tracing", lambda: False)  # torch is dropping TorchScript
count_dispatch_modes = find("torch._C:_len_torch_dispatch_stack")
_TRACING_MODES = [
    find(f"torch._C:_TorchDispatchModeKey.{name}") for name in ("FAKE", "PROXY", "FUNCTIONAL")
]
_dispatch_mode = find("torch._C:_get_dispatch_mode")
without_function_modes = find("torch._C:DisableTorchFunction")
without_dispatch_modes = find("torch._C:_DisableTorchDispatch")
with_no_modes_stacked = find("torch.utils._python_dispatch:_disable_current_modes")
# The modes of selective checkpointing's forward pass and of its recompute.
checkpoint_modes = (
    find("torch.utils.checkpoint:_CachingTorchDispatchMode", None),
    find("torch.utils.checkpoint:_CachedTorchDispatchMode", None),
)

# Tensors.
has_storage = find("torch._C:_has_storage")
is_zero_tensor = find("torch:Tensor._is_zerotensor")
is_view = find("torch:Tensor._is_view")
version_of = find("torch:Tensor._version.__get__")  # it grows with each update in place
no_torch_function = find("torch._C:_disabled_torch_function_impl", None)
FakeTensor = find("torch._subclasses:FakeTensor", ())  # for isinstance
_TensorGuards = find("torch._C:_dynamo.guards.TensorGuards", None)

# Tensor subclasses.
make_wrapper_subclass = find("torch:Tensor._make_wrapper_subclass")
make_subclass = find("torch:Tensor._make_subclass", lambda cls, x: x.as_subclass(cls))
without_subclass_functions = find("torch._C:DisableTorchFunctionSubclass")
tree_map_only = find("torch.utils._pytree:tree_map_only")

# Autograd.
any_requires_grad = find(
    "torch._C:_any_requires_grad",
    lambda *values: any(getattr(x, "requires_grad", False) for x in values),
)
keeps_the_graph = find("torch._C:_autograd._get_current_graph_task_keep_graph", lambda: True)
below_autograd = find("torch._C:_AutoDispatchBelowAutograd")
below_view_tracking = find("torch._C:_AutoDispatchBelowADInplaceOrView")
is_forward_grad_enabled = find("torch._C:_is_fwd_grad_enabled")
set_forward_grad_enabled = find("torch.autograd.forward_ad:_set_fwd_grad_enabled")
find("torch.autograd.forward_ad:_current_level")  # it changes, so it is read where it is needed
SingleLevelFunction = find("torch.autograd.function:_SingleLevelFunction", torch.autograd.Function)
allowing_single_level_functions = find(
    "torch._functorch.utils:enable_single_level_autograd_function", nullcontext
)
compiled_autograd_key = find("torch.autograd:Function._compiled_autograd_key")

# The dispatcher and the compiler.
keys_after = find("torch._C:_dispatch_keyset_full_after")
has_kernel = find("torch._C:_dispatch_has_computed_kernel_for_dispatch_key")
_library = find("torch._C:_dispatch_library")
remove_kernels = find("torch.library:Library._destroy")
disable_dynamo = find("torch:_disable_dynamo", torch.compiler.disable)  # this imports no Dynamo
compilers_context = find("torch._guards:TracingContext.try_get")
_frames = [
    find(f"torch._C:_dynamo.eval_frame.{name}", None)
    for name in ("_FrameAction", "_FrameExecStrategy", "set_code_exec_strategy")
]


def is_in_dual_level() -> bool:
    return forward_ad._current_level >= 0


def is_transforming_or_dual() -> bool:
    """Under a `torch.func` transform, or in forward-mode autograd."""
    return is_transforming() or is_in_dual_level()


@contextmanager
def in_dual_level() -> Iterator[None]:
    """Tells Python of a level that is open already, in C++ alone."""
    forward_ad._current_level = 0
    try:
        yield
    finally:
        forward_ad._current_level = -1


@contextmanager
def without_modes() -> Iterator[None]:
    """No mode and no subclass sees the operators that run meanwhile."""
    with without_function_modes(), without_dispatch_modes():
        yield


def is_watched() -> bool:
    """Whether a tracer, a transform or a mode is active, which would not see a bare launch."""
    return (
        is_dynamo_compiling()
        or count_dispatch_modes() > 0
        or is_transforming()
        or forward_ad._current_level >= 0
        or is_jit_tracing()
    )


def is_traced() -> bool:
    """Whether a program is being recorded to run later. A mode that only looks on does not."""
    if is_dynamo_compiling() or is_jit_tracing():
        return True
    return count_dispatch_modes() > 0 and any(map(_dispatch_mode, _TRACING_MODES))


def guards_for(tensors: tuple[torch.Tensor, ...]) -> tuple[Callable[..., bool], ...]:
    """One function that says whether its arguments are like these, or none if there can be none."""
    if _TensorGuards is None or len(set(map(id, tensors))) < len(tensors):
        return ()
    sizes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
    return (_TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check,)


def override(operator: Any, key: str, kernel: Callable[..., Any], name: str) -> Callable[[], None]:
    """Returns what undoes it. `Library.impl` would make torch refuse any later override."""
    library = _library("IMPL", operator.namespace, key, name, 0)
    library.impl(operator.name(), key, kernel, False)
    return library.reset


def schema_of(operator: Any) -> str:
    return str(operator._schema)


def argument_defaults(operator: Any) -> dict[str, Any]:
    """By name, in the schema's order. A required argument has None."""
    return {argument.name: argument.default_value for argument in operator._schema.arguments}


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


def written_by(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    """The tensors that this call of an operator updates in place."""
    for place, parameter in enumerate(operator._schema.arguments):
        if parameter.alias_info and parameter.alias_info.is_write:
            given = args[place] if place < len(args) else kwargs.get(parameter.name)
            yield from given if isinstance(given, (list, tuple)) else [given]


_DispatchMode = find("torch.utils._python_dispatch:TorchDispatchMode", None)


def observing_operators(observe: Callable[..., Any]) -> Any:
    """A context in which each operator becomes `observe(name, run, args, kwargs)`."""
    if _DispatchMode is None:
        raise RuntimeError("this torch has no TorchDispatchMode")

    class Observer(_DispatchMode):  # type: ignore[misc, valid-type]
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # or the first operator would import Dynamo

        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            kwargs = kwargs or {}
            return observe(op.overloadpacket.__name__, lambda: op(*args, **kwargs), args, kwargs)

    return Observer()
