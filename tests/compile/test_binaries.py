"""Each family builds for each GPU, fits it, and uses the instructions that it is meant to."""

import itertools
import re
from collections import Counter, defaultdict
from dataclasses import replace

import pytest
import torch

from tests.compile.toolchain import accesses_before_waiting
from tests.support import H100, legal_configs, problem
from triton_gemm import kernels
from triton_gemm.core.device import PRESETS
from triton_gemm.formats.description import Format
from triton_gemm.kernels.config import Config
from triton_gemm.tuning import cost_model

ARITHMETICS = ["bf16", "fp32", "ieee", "tf32", "fp64"]


@pytest.mark.parametrize("kernel", ["pointer", "gluon"])
def test_a_missing_wait_would_be_seen(build, kernel):
    lowered = problem("4096x4096x4096")
    configs = [c for c in binaries(lowered, H100) if c.kernel == kernel]
    ptx = build(lowered, H100, min(configs, key=lambda c: c.block_m * c.block_n)).ptx
    early = "".join(accesses_before_waiting(ptx.replace("griddepcontrol.wait", "")))
    assert re.search(r"cp\.async\S*\.shared\S*\.global", early)


def binaries(lowered, device):
    """One config for each binary: tile orders share theirs. The cluster kernel has its own file."""
    configs = (c for c in legal_configs(lowered, device) if c.kernel != "cluster")
    return list({c.binary: c for c in configs}.values())


def extremes(lowered, device, pick):
    """Each family's config with the `max` or the `min` of shared memory."""
    sizes = defaultdict(dict)
    for c in binaries(lowered, device):
        sizes[c.kernel][c] = kernels.FAMILIES[c.kernel].shared_bytes(lowered, device, c)
    return [pick(size, key=size.get) for size in sizes.values()]


def aligned_cases(gpu, dtype, every_config):
    device, lowered = PRESETS[gpu], problem("4096x4096x4096", dtype=dtype, layout="nn")
    configs, largest = binaries(lowered, device), extremes(lowered, device, max)
    planes = [c for c in largest if c.kernel == "planes"]
    # Three consumers have the fewest registers each, so a new ptxas spills there first.
    crowded = [c for c in configs if c.num_warps == 12 and dtype == "bf16"][:3]
    if not every_config:
        chosen = next(c for c in cost_model.rank(lowered, device) if c.kernel != "cluster")
        smallest = extremes(lowered, device, min)
        sample = configs[::16] if (device, dtype) == (H100, "bf16") else []
        # The other GPUs run one family, whose configs differ little between dtypes.
        more = [chosen, *smallest] if device == H100 or dtype == "bf16" else []
        configs = dict.fromkeys([*largest, *more, *crowded, *sample])
    for config in configs:
        repeated = config in crowded[:1] or (config in largest and dtype == "bf16")
        repeated &= not gpu.startswith("rtx")  # these run the A100's instructions
        marks = pytest.mark.each_triton if repeated or config in planes else ()
        yield pytest.param(device, lowered, config, id=f"{gpu}-{dtype}-{config}", marks=marks)


def pytest_generate_tests(metafunc):
    if "config" in metafunc.fixturenames:
        every_config = metafunc.config.getoption("--every-config")
        cases = [
            case
            for gpu, dtype in itertools.product(PRESETS, ARITHMETICS)
            for case in aligned_cases(gpu, dtype, every_config)
        ]
        metafunc.parametrize(("device", "lowered", "config"), cases)


def test_aligned_problems(build, device, lowered, config):
    tight = lowered.precision == "tf32" and config.block_m == 192
    ptx = build(lowered, device, config, known_to_spill=tight).ptx
    if config.kernel == "planes":
        products = re.findall(r"wgmma\.mma_async\S*k16\.f32\.(\w+)", ptx)
        each = 4 * config.num_warps // 4  # instructions in a step, by consumers
        assert Counter(products) == {"f16": 3 * each, "bf16": 6 * each}
        return
    if config.kernel in ("tma", "gluon") or "cp.async.bulk" in ptx:
        assert "cp.async.bulk.tensor.2d.shared" in ptx
        assert "cp.async.bulk.tensor.2d.global" in ptx
        assert not re.search(r"(ld|st)\.global\S*\.b16", ptx)
        assert ("setmaxnreg" in ptx) == (config.kernel == "gluon")
    elif config.num_stages > 1:
        assert re.search(r"cp\.async\.cg\.shared\.global.*0x10", ptx)

    assert device != H100 or "m8n8k4" not in ptx  # float64 at half the rate
    tensor_core = re.search(r"wgmma\.mma_async|tcgen05\.mma|mma\.sync", ptx)
    if lowered.arithmetic == "fp32":
        narrow = re.search(r"wgmma\.mma_async|tcgen05\.mma|mma\.sync(?!\S*f64)", ptx)
        assert not (tensor_core if lowered.precision == "ieee" else narrow)
        assert "tf32" not in re.sub(r"//.*|\.loc.*", "", ptx)
    elif lowered.arithmetic == "fp64":
        instructions = set(re.findall(r"mma\S*\.(m\d+n\d+k\d+)", ptx))
        assert config.kernel != "gluon" or instructions == {"m16n8k8"}
    else:
        fills_a_warpgroup = config.kernel == "gluon" or (
            config.block_m >= 64 and config.num_warps >= 4
        )
        newest = {90: "wgmma.mma_async", 100: "tcgen05.mma"} if fills_a_warpgroup else {}
        assert tensor_core[0] == newest.get(device.capability, "mma.sync")


@pytest.mark.parametrize("layout", ["nt", "tn", "tt"])
@pytest.mark.parametrize(("batch", "out_dtype"), [("1", torch.float16), ("3", torch.float32)])
def test_tma_transposes_for_free(build, layout, batch, out_dtype):
    lowered = problem("4096x4096x4096", dtype="fp16", layout=layout, batch=batch)
    lowered = replace(lowered, out=replace(lowered.out, format=Format(out_dtype)))
    ptx = build(lowered, H100, Config.parse("tma-128x256x64-warps8-stages4-group8")).ptx
    assert "wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16" in ptx
    assert not re.search(r"ldmatrix|ld\.shared", ptx)  # operands never pass through registers


@pytest.mark.parametrize(
    ("layout", "batch", "out_dtype", "size"),
    [
        ("nt", "1", torch.float16, 4095),
        ("tn", "3", torch.float32, 4096),
        ("tt", "1", torch.float16, 4095),
    ],
)
def test_gluon_in_other_layouts(build, layout, batch, out_dtype, size):
    lowered = problem(f"{size}x{size}x{size}", dtype="fp16", layout=layout, batch=batch)
    lowered = replace(lowered, out=replace(lowered.out, format=Format(out_dtype)))
    tile = {"nt": (16, 64), "tn": (192, 192), "tt": (128, 128)}[layout]
    configs = [c for c in binaries(lowered, H100) if (c.block_m, c.block_n) == tile]
    config = next(c for c in configs if c.kernel == "gluon")
    ptx = build(lowered, H100, config, known_to_spill=batch != "1").ptx
    assert bool(re.search(r"cp\.async\.bulk\.tensor\.\dd\.global", ptx)) == (size == 4096)


def test_gluon_reads_tf32_from_shared_memory_where_both_lie_along_k(build):
    config = Config.parse("gluon-64x64x64-warps4-stages6-group8")
    for layout, through_registers in (("nt", False), ("tt", True)):
        ptx = build(problem("4096x4096x4096", dtype="tf32", layout=layout), H100, config).ptx
        assert bool(re.search(r"k8\.f32\.tf32\.tf32 \{[^}]*\}, \{", ptx)) == through_registers


@pytest.mark.each_triton
@pytest.mark.parametrize(("turns", "barriers"), [(0, 0), (1, 2)])
def test_gluon_sets_up_no_barrier_that_it_does_not_use(build, turns, barriers):
    """Its memory would be shared with data, and the kernel could hang or store wrong values."""
    lowered = problem("4096x4096x4096")
    configs = [c for c in binaries(lowered, H100) if c.kernel == "gluon"]
    config = min((c for c in configs if c.option("turns") == turns), key=lambda c: c.block_n)
    ptx = build(lowered, H100, config).ptx
    assert ptx.count("mbarrier.init") == 2 * config.num_stages + barriers


@pytest.mark.parametrize(("gpu", "dtype"), [("h100", "bf16"), ("a100", "fp64")])
def test_the_vector_kernel_loads_16_bytes_at_a_time(build, gpu, dtype):
    """A shallow box has fewer bytes than that for each thread."""
    lowered, device = problem("1x4096x4096", dtype=dtype), PRESETS[gpu]
    for config in (c for c in binaries(lowered, device) if c.kernel == "vector"):
        ptx = build(lowered, device, config).ptx
        assert config.block_k <= 64 or re.search(r"ld\.global\.(v4\.b32|v2\.b64)", ptx)


@pytest.mark.parametrize(("size", "copy_bytes"), [(3000, 16), (3004, 8), (3002, 4)])
def test_loads_are_as_wide_as_the_alignment_allows(build, size, copy_bytes):
    lowered = problem(f"{size}x{size}x{size}", layout="tn", batch="2")
    ptx = build(lowered, H100, Config.parse("pointer-64x64x64-warps4-stages3-group8")).ptx
    widths = re.findall(r"cp\.async\.c[ag]\.shared\.global.*?\], (0x\w+)", ptx)
    assert {int(width, 16) for width in widths} == {copy_bytes}


@pytest.mark.parametrize(
    ("gpu", "dtype"),
    [
        *((gpu, "bf16") for gpu in PRESETS),
        *(("h100", dtype) for dtype in ("ieee", "fp64")),
        *(pytest.param("h100", x, marks=pytest.mark.every_config) for x in ("fp32", "tf32")),
    ],
)
def test_the_choice_for_an_unaligned_problem(build, gpu, dtype):
    lowered, device = problem("4095x4095x4095", dtype=dtype), PRESETS[gpu]
    config = cost_model.rank(lowered, device)[0]
    known = (device, dtype) in ((H100, "ieee"), (PRESETS["rtx5090"], "bf16"))
    build(lowered, device, config, known_to_spill=known)


@pytest.mark.parametrize(
    ("tile", "needs_a_mask"),
    [pytest.param("128x256x64-warps8-stages4", False, marks=pytest.mark.each_triton),
     ("128x160x64-warps8-stages5", True)],
)  # fmt: skip
def test_a_symmetric_tile_leaves_twice_by_tma(build, tile, needs_a_mask):
    lowered = problem("4096x4096x4096", op="symmetric")
    ptx = build(lowered, H100, Config.parse(f"gluon-{tile}-group8")).ptx
    assert re.search(r"stmatrix\S*\.trans", ptx)
    assert bool(re.search(r"st\.global\S*\.b16", ptx)) == needs_a_mask


@pytest.mark.parametrize("gpu", ["h100", "a100"])
def test_a_complex_product(build, gpu):
    lowered, device = problem("2048x2048x2048", dtype="complex64", layout="nn"), PRESETS[gpu]
    config = cost_model.rank(lowered, device)[0]
    assert (config.kernel == "planes") == (device == H100)
    build(lowered, device, config)


def test_sizes_past_32_bits(build):
    lowered = problem(f"{2**31 + 8}x8x{2**31 + 8}")
    build(lowered, H100, Config.parse("pointer-64x64x64-warps4-stages3-group8"))
