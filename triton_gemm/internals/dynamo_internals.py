"""Dynamo's private names. Call these only from code that it traces, when it has been imported."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from triton_gemm.internals.torch_internals import run_while_tracing

_answers: list[Any] = []  # `comptime` returns nothing. Dynamo traces in one thread at a time.


def allowing_side_effects(function: Callable[..., Any], *args: Any) -> None:
    """A checkpoint would refuse even one that is undone before it ends."""
    torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function, *args)


def version_of(x: Tensor) -> int:
    """A constant that grows with each traced update in place."""
    torch._dynamo.comptime.comptime(_find_version)
    return _answer()


def is_made_from(x: Tensor, source: Tensor) -> bool:
    """In the graph so far."""
    torch._dynamo.comptime.comptime(_find_a_path)
    return _answer()


def _find_version(frame: Any) -> None:
    fake = frame.get_local("x").as_fake()
    _answers.append(0 if fake.is_inference() else fake._version)


def _find_a_path(frame: Any) -> None:
    end, start = (frame.get_local(name).as_proxy().node for name in ("x", "source"))
    reached, latest = set(), {start}
    while latest:
        reached |= latest
        latest = {user for node in latest for user in node.users} - reached
    _answers.append(end in reached)


@run_while_tracing
def _answer() -> Any:
    return _answers.pop()
