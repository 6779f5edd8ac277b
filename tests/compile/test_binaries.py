"""Each family builds for each GPU, fits it, and uses the instructions that it is meant to."""

import re
from dataclasses import replace

import pytest
import torch

from tests.compile.toolchain import toolchain
from tests.support import H100, problem
from triton_gemm import kernels
from triton_gemm.device import PRESETS
from triton_gemm.kernels.config import Config
from triton_gemm.tuning import cost_model

ARITHMETICS = ["bf16", "fp32", "tf32", "fp64"]


@pytest.fixture(scope="module")
def build():
    """Compile, and check what must hold for every binary."""

    def checked(lowered, device, config):
        binary = compile_one(lowered, device, config)
        bound = kernels.FAMILIES[config.kernel].shared_bytes(lowered, device, config)
        assert binary.shared_bytes <= bound <= device.shared_bytes
        # ptxas spills a few registers in some pointer tiles, and which ones changes by version.
        assert binary.spilled_bytes <= (32 if config.kernel == "pointer" else 0)
        assert "serialized" not in binary.ptxas_log  # wgmma, warnings C7510 and on
        assert re.search(rf"\.target sm_{device.capability}", binary.ptx)
        if device.capability >= H100.capability:
            first_access = re.search(r"ld\.global|st\.global|cp\.async", binary.ptx).start()
            assert binary.ptx.index("griddepcontrol.wait") < first_access
        return binary

    with toolchain() as compile_one:
        yield checked


def binaries(lowered, device):
    """One config for each binary: tile orders share theirs."""
    return list({c.binary: c for c in kernels.legal_configs(lowered, device)}.values())


def pytest_generate_tests(metafunc):
    if "config" not in metafunc.fixturenames:
        return
    cases = []
    for gpu, device in PRESETS.items():
        for dtype in ARITHMETICS:
            lowered = problem("4096x4096x4096", dtype=dtype, layout="nn")
            configs = binaries(lowered, device)
            if device is not H100 and not metafunc.config.getoption("--every-config"):
                size = {
                    c: kernels.FAMILIES[c.kernel].shared_bytes(lowered, device, c) for c in configs
                }
                chosen = cost_model.rank(lowered, device)[0]
                configs = dict.fromkeys([chosen, max(size, key=size.get), min(size, key=size.get)])
            cases += [pytest.param(device, lowered, c, id=f"{gpu}-{dtype}-{c}") for c in configs]
    metafunc.parametrize(("device", "lowered", "config"), cases)


def test_aligned_problems(build, device, lowered, config):
    ptx = build(lowered, device, config).ptx
    if config.kernel == "tma":
        assert "cp.async.bulk.tensor.2d.shared" in ptx
        assert "cp.async.bulk.tensor.2d.global" in ptx
        assert not re.search(r"(ld|st)\.global", ptx)
    elif config.num_stages > 1:
        assert re.search(r"cp\.async\.cg\.shared\.global.*0x10", ptx)

    tensor_core = re.search(r"wgmma\.mma_async|tcgen05\.mma|mma\.sync", ptx)
    if lowered.arithmetic == "fp32":
        assert not tensor_core
        assert "tf32" not in re.sub(r"//.*|\.loc.*", "", ptx)
    elif lowered.arithmetic != "fp64":
        newest = {90: "wgmma.mma_async", 100: "tcgen05.mma"} if config.block_m >= 64 else {}
        assert tensor_core[0] == newest.get(device.capability, "mma.sync")


@pytest.mark.parametrize("layout", ["nt", "tn", "tt"])
@pytest.mark.parametrize(("batch", "out_dtype"), [("1", torch.float16), ("3", torch.float32)])
def test_tma_transposes_for_free(build, layout, batch, out_dtype):
    lowered = problem("4096x4096x4096", dtype="fp16", layout=layout, batch=batch)
    lowered = replace(lowered, out=replace(lowered.out, dtype=out_dtype))
    ptx = build(lowered, H100, Config.parse("tma-128x256x64-warps8-stages4-group8")).ptx
    assert "wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16" in ptx
    assert not re.search(r"ldmatrix|ld\.shared", ptx)  # operands never pass through registers


@pytest.mark.parametrize(("size", "copy_bytes"), [(3000, 16), (3004, 8), (3002, 4)])
def test_loads_are_as_wide_as_the_alignment_allows(build, size, copy_bytes):
    lowered = problem(f"{size}x{size}x{size}", layout="tn", batch="2")
    ptx = build(lowered, H100, Config.parse("pointer-64x64x64-warps4-stages3-group8")).ptx
    widths = re.findall(r"cp\.async\.c[ag]\.shared\.global.*?\], (0x\w+)", ptx)
    assert {int(width, 16) for width in widths} == {copy_bytes}


@pytest.mark.parametrize("device", PRESETS.values(), ids=PRESETS)
@pytest.mark.parametrize("dtype", ARITHMETICS)
def test_the_choice_for_an_unaligned_problem(build, device, dtype):
    lowered = problem("4095x4095x4095", dtype=dtype)
    build(lowered, device, cost_model.rank(lowered, device)[0])


def test_sizes_past_32_bits(build):
    lowered = problem(f"{2**31 + 8}x8x{2**31 + 8}")
    build(lowered, H100, Config.parse("pointer-64x64x64-warps4-stages3-group8"))
