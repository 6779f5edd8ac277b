"""The settings under which rivals race."""

import pytest
import torch

from triton_gemm.report import contenders
from triton_gemm.workloads.case import Case


@pytest.mark.parametrize(("dtype", "older_name"), [("tf32", "high"), ("fp32", "highest")])
def test_both_of_torchs_switches_agree_since_inductor_reads_the_older(dtype, older_name):
    settings = torch.backends.cuda.matmul
    before = settings.fp32_precision, torch.get_float32_matmul_precision()
    with contenders.torch_precision(Case.parse_shape("8x8x8", dtype=dtype)):
        assert torch.get_float32_matmul_precision() == older_name
        assert settings.allow_tf32 == (settings.fp32_precision == "tf32") == (dtype == "tf32")
    assert (settings.fp32_precision, torch.get_float32_matmul_precision()) == before
