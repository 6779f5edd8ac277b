"""What the public launcher hands to Triton."""

from unittest import mock

import pytest
import torch

from tests.support import H100, legal_configs, problem
from triton_gemm import kernels
from triton_gemm.kernels.launch import Descriptor, Pointer
from triton_gemm.runtime import public

COUNTERS = 4096  # their address


def assert_passed(value, argument, tensors):
    match argument:
        case Pointer(tensor="counters"):
            assert value == COUNTERS
        case Pointer(tensor=name) | Descriptor(tensor=name):
            if isinstance(argument, Descriptor):
                described = value.shape, value.strides, value.block_shape
                assert described == (
                    *map(list, (argument.shape, argument.strides, argument.block)),
                )
                value = value.base
            assert value.dtype == argument.dtype
            if value.numel():
                assert value.data_ptr() == tensors[name].data_ptr() + argument.offset
        case tuple():
            for pair in zip(value, argument, strict=True):
                assert_passed(*pair, tensors)
        case _:
            assert value == getattr(argument, "value", argument)


@pytest.mark.parametrize(
    ("shape", "dtype", "layout"),
    [
        ("24x72x4095", "fp16", "nn"),
        ("131x67x45", "bf16", "tn"),
        ("260x136x264", "tf32", "tn"),
        ("260x264x264", "fp32", "nt"),
    ],
)
def test_every_launch_finds_its_tensors(shape, dtype, layout, monkeypatch, limit_scratch):
    """Repacked operands, planes and panels start part of the way into theirs."""
    limit_scratch(1_300_000, side_unit=64)
    monkeypatch.setattr(public, "bind_context", lambda: None)
    lowered = problem(shape, dtype=dtype, layout=layout)
    operands = [torch.empty(spec.shape, dtype=spec.dtype) for spec in lowered.specs()]
    configs = legal_configs(lowered, H100)
    assert {config.kernel for config in configs} & {"gluon", "planes"}
    for config in {config.unordered: config for config in configs}.values():
        launches = kernels.launches(lowered, H100, config)
        scratch = torch.empty(max(launch.scratch_bytes for launch in launches), dtype=torch.uint8)
        values = dict(zip(("a", "b", "out", "scratch"), (*operands, scratch), strict=True))
        for launch in launches:
            kernel = mock.MagicMock()
            public.runner(launch, kernel)(values | {"counters": COUNTERS})
            passed = kernel[launch.programs].call_args.args
            for name, value in zip(launch.kernel.arg_names, passed, strict=True):
                assert_passed(
                    value, launch.pdl if name == "pdl" else launch.arguments[name], values
                )
