"""The cluster kernel's launches, for any sizes. The schedule is walked as its programs would."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest

from tests.support import H100, problem
from triton_gemm import kernels
from triton_gemm.core.device import within_limit
from triton_gemm.explanation import explain_problem
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.hopper import cluster
from triton_gemm.kernels.hopper.cluster import geometry
from triton_gemm.runtime import compiler
from triton_gemm.tuning.store import Records

KINDS = [{"layout": x} for x in ("nt", "nn", "tn", "tt")] + [{"dtype": "e4m3", "op": "scaled+row"}]


@pytest.mark.parametrize("seed", range(4))
def test_the_tiles_cover_the_result_and_fit_shared_memory(seed):
    draw = random.Random(seed)
    for _ in range(500):
        check_a_launch(draw)


def check_a_launch(draw):
    m, n, k = (draw.randint(1, draw.choice([4, 40, 600])) for _ in "mnk")
    kind, sms = draw.choice(KINDS), draw.choice([132, 114, 16])
    m = 8 * m if kind.get("layout", "n")[0] == "t" else 7 * m
    lowered, device = problem(f"{m}x{8 * n}x{16 * k}", **kind), replace(H100, sm_count=sms)
    config = draw.choice(cluster.FAMILY.space(lowered, device))
    assert kernels.why_illegal(lowered, device, config) is None
    (launch,) = kernels.launches(lowered, device, config)
    schedule, traits = launch.arguments["schedule"], launch.arguments["traits"].value
    assert schedule.width in traits.widths
    assert launch.programs == schedule.clusters * launch.cluster <= sms
    assert launch.cluster == schedule.splits << schedule.sharing_bits <= 8

    height, length = (lowered.n, m) if config.option("fit_m") else (m, lowered.n)
    down, across = schedule.order[1::-1] if traits.out_transposed else schedule.order[:2]
    assert down * across == schedule.end_unit
    for size, tiles, block, last in [
        (height, down << schedule.row_bits, traits.block_m, schedule.last_row),
        (
            length,
            across << schedule.sharing_bits - schedule.row_bits,
            schedule.width,
            schedule.last_col,
        ),
    ]:
        covered = np.zeros(size, dtype=bool)
        for start in np.minimum(np.arange(tiles) * block, last):
            covered[start : start + block] = True
        assert covered.all()

    steps = schedule.splits * schedule.split_steps + schedule.longer_splits
    assert steps == -(-lowered.k // config.block_k)
    assert schedule.split_steps > 0
    assert (
        schedule.splits == 1 or schedule.clusters == schedule.end_unit
    )  # its stages are the inbox

    # A stage is released only after the next has been filled, so two steps need two stages.
    steps_each = -(-schedule.end_unit // schedule.clusters) * -(-steps // schedule.splits)
    assert min(steps_each, 2) <= schedule.stages <= 16
    assert sum(x.step_bytes for x in launch.arguments["loads"]) <= schedule.stage_bytes
    assert schedule.stage_bytes % 1024 == 0  # the swizzle's period
    buffers = sum(traits.partitions) // 4 * schedule.buffers * geometry.BUFFER_BYTES
    used = 1024 + schedule.stages * schedule.stage_bytes + buffers
    subtiles = traits.block_m // 64 * -(-schedule.width // 32)
    inbox = -(-subtiles // schedule.splits) * schedule.splits * 8192 * (schedule.splits > 1)
    assert max(used, 1024 + inbox) <= launch.shared_bytes <= device.shared_bytes


@pytest.mark.parametrize(
    ("shape", "design", "tiles"),
    [
        ("1164x8192x2048", "208x128x64-warps8-stages16-group8-fit_m1-turns1", "384 of 200x128"),
        ("1209x2048x2048", "256x128x64-warps8-stages16-group8-fit_m1", "128 of 152x128"),
        ("512x14336x4096", "256x208x64-warps8-stages16-group8-fit_n1", "256 of 256x112"),
        ("107x2048x2048", "128x64x64-warps4-stages16-group8-fit_m1-half_sms1", "64 of 56x64"),
    ],
)
def test_a_tile_is_as_narrow_as_its_waves_allow(shape, design, tiles):
    shown = explain_problem(problem(shape), H100, Records(), Config.parse(f"cluster-{design}"))
    assert f"tiles     {tiles} on 132 SMs" in repr(shown)


def test_twelve_binaries_serve_every_config_at_any_size():
    variants = {
        compiler.variant_of(launch)
        for lowered in map(problem, ["7x264x64", "1164x8192x2048"])
        for config in {c.unordered: c for c in cluster.FAMILY.space(lowered, H100)}.values()
        for launch in kernels.launches(lowered, H100, config)
    }
    assert len(variants) == 12


def test_an_sm_limit_rules_out_clusters(monkeypatch):
    monkeypatch.setenv("TRITON_GEMM_SM_LIMIT", "3")
    lowered, device = problem("300x512x4096"), within_limit(H100)
    configs = cluster.FAMILY.space(lowered, device)
    launches = list(itertools.chain(*(kernels.launches(lowered, device, c) for c in configs)))
    assert {launch.cluster for launch in launches} == {1}
    assert max(launch.programs for launch in launches) == 3


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dtype": "fp32"}, "takes fp16, bf16, FP8 and TF32"),
        ({"dtype": "tf32", "layout": "nn"}, "contiguous along K"),
        ({"dtype": "e4m3", "op": "scaled+row", "out_dtype": "fp32"}, "only a 16-bit result"),
        ({"batch": "3"}, "takes one matrix"),
        ({"op": "linear+residual"}, "a second matrix"),
        ({"op": "gated+silu"}, "a second matrix"),
        ({"dtype": "e4m3", "op": "scaled+block"}, "no scales for blocks"),
    ],
)
def test_what_it_leaves_to_the_other_families(fields, cause):
    assert cause in cluster.FAMILY.refusal(problem("512x512x512", **fields), H100)


@pytest.mark.parametrize("family", ["cluster", "gluon"])
def test_scales_past_32_bit_offsets_are_refused(family):
    near = problem("512x512x512", dtype="e4m3", op="scaled+row")
    far = replace(near, a=replace(near.a, scales=replace(near.a.scales, row_stride=2**23)))
    assert kernels.FAMILIES[family].refusal(near, H100) is None
    assert "too far apart" in kernels.FAMILIES[family].refusal(far, H100)
