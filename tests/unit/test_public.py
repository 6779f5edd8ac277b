"""What the public launcher hands to Triton."""

from unittest import mock

import pytest
import torch

from tests import float32
from tests.support import H100, legal_configs, problem
from triton_gemm import kernels
from triton_gemm.runtime import public


@pytest.mark.parametrize(
    ("shape", "dtype", "layout"),
    [
        ("24x72x4095", "fp16", "nn"),
        ("131x67x45", "bf16", "tn"),
        ("260x136x264", "tf32", "tn"),
        ("260x264x264", "fp32", "nt"),
    ],
)
def test_every_launch_finds_its_tensors(shape, dtype, layout, monkeypatch):
    """Repacked operands, planes and panels start part of the way into theirs."""
    float32.limit_scratch(monkeypatch, 1_000_000)
    monkeypatch.setattr(public, "bind_context", lambda: None)
    lowered = problem(shape, dtype=dtype, layout=layout)
    operands = [torch.empty(spec.shape, dtype=spec.dtype) for spec in lowered.specs()]
    configs = legal_configs(lowered, H100)
    assert {config.kernel for config in configs} & {"gluon", "planes"}
    for config in {config.unordered: config for config in configs}.values():
        launches = kernels.launches(lowered, H100, config)
        scratch = torch.empty(max(launch.scratch_bytes for launch in launches), dtype=torch.uint8)
        for launch in launches:
            kernel = mock.MagicMock()
            public.runner(launch, kernel)(*operands, scratch, 4096)
            assert len(kernel[launch.programs].call_args.args) == len(launch.kernel.arg_names)
