"""The choice of a config on preset GPUs."""

from dataclasses import replace

import pytest

from tests.support import H100, SAMPLES, problem
from triton_gemm import kernels
from triton_gemm.core.device import PRESETS
from triton_gemm.explanation import explain_problem
from triton_gemm.kernels.config import Config
from triton_gemm.runtime import compiler
from triton_gemm.tuning import cost_model, selection
from triton_gemm.tuning.store import Key, Record, Records
from triton_gemm.workloads import shapes

RUNNABLE = [case for case in shapes.suite("all") if not case.unsupported]
SMALL = Config.parse("pointer-64x64x64-warps4-stages3-group8")


def first_choice(lowered, device=H100, records=(), requested=None):
    return next(selection.choices(lowered, device, Records(records), requested))


@pytest.mark.parametrize("device", PRESETS.values(), ids=PRESETS)
def test_every_gpu_has_a_choice_for_every_suite(device):
    for case in RUNNABLE:
        config = first_choice(case.problem(), device).config
        assert kernels.why_illegal(case.problem(), device, config) is None
        assert Config.parse(str(config)) == config


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
def test_large_products_get_large_tiles_and_on_hopper_tma(layout):
    lowered = problem("5120x7168x3584", layout=layout)
    for device in PRESETS.values():
        config = first_choice(lowered, device).config
        assert config.kernel in (("cluster", "gluon", "tma") if device is H100 else ("pointer",))
        assert config.block_m * config.block_n >= 128 * 128


@pytest.mark.parametrize("device", [H100, PRESETS["a100"]], ids=["h100", "a100"])
@pytest.mark.parametrize("shape", ["8x5120x5120", "5120x8x5120", "40x40x100000"])
def test_thin_products_get_enough_programs_to_use_the_gpu(shape, device):
    lowered = problem(shape)
    (launch,) = kernels.launches(lowered, device, first_choice(lowered, device).config)
    assert launch.programs > device.sm_count // 2


@pytest.mark.parametrize(("shape", "way"), [("8192x256x4096", 1), ("256x8192x4096", 2)])
def test_the_smaller_tf32_operand_is_the_one_that_is_turned(shape, way):
    assert first_choice(problem(shape, dtype="tf32", layout="tn")).config.option("repack") == way


def test_repacking_is_chosen_only_where_the_copy_is_read_often():
    assert first_choice(problem("3001x3001x3001")).config.option("repack")
    assert not first_choice(problem("1x9001x9001")).config.option("repack")
    assert not first_choice(problem("33x33x33")).config.option("repack")


@pytest.mark.parametrize("fields", [{"dtype": "int8"}, {"dtype": "e4m3", "op": "scaled+row"}])
def test_aligned_bytes_along_k_are_copied_only_on_request(fields):
    lowered = problem("4096x4096x6288", **fields)  # its rows start off sectors
    untuned = [choice.config for choice in selection.choices(lowered, H100, Records())]
    assert not [config for config in untuned if config.option("repack")]
    pinned = untuned[0].with_option("repack", 1)
    assert explain_problem(lowered, H100, Records(), pinned).predicted_us > 0
    assert pinned in cost_model.rank(lowered, H100)
    assert first_choice(lowered, requested=pinned).config == pinned
    assert len(kernels.launches(lowered, H100, pinned)) == 2
    assert first_choice(problem("4096x4096x6287", **fields)).config.option("repack")


def test_a_large_unaligned_product_on_cuda_cores_is_repacked():
    assert first_choice(problem("3001x2999x3003", dtype="ieee")).config.option("repack")


def test_the_order_of_choice():
    lowered = shapes.suite("large")[0].problem()
    record = Record.measured(lowered, H100, SMALL, 1.0)
    requested = cost_model.rank(lowered, H100)[-1]
    assert first_choice(lowered, H100, [record], requested)[:2] == (requested, "config")
    assert first_choice(lowered, H100, [record])[:2] == (SMALL, "store")
    assert first_choice(lowered, H100).source == "table"
    assert first_choice(lowered, PRESETS["a100"], [record]).source == "model"


def test_a_record_too_large_for_the_card_is_passed_over():
    lowered, card = problem("4096x4096x4096"), replace(PRESETS["rtx4090"], shared_bytes=2**16)
    record = Record.measured(
        lowered, card, Config.parse("pointer-64x64x128-warps4-stages4-group8"), 1
    )
    assert first_choice(lowered, replace(card, shared_bytes=2**18), [record]).source == "store"
    assert first_choice(lowered, card, [record]).source == "model"
    with pytest.raises(ValueError, match="shared memory"):
        first_choice(lowered, card, requested=record.config)


@pytest.mark.parametrize(
    ("gpu", "n_and_k"),
    [
        ("a100", "4096x4096"),
        *(("h100", sides) for sides in ("4096x4096", "768x3072", "1001x1003")),
        *(
            pytest.param("h100", sides, marks=pytest.mark.every_config)
            for sides in ("3072x768", "14336x4096", "50257x768")
        ),
    ],
)
def test_every_m_to_4096_needs_at_most_16_binaries(gpu, n_and_k):
    variants, device = set(), PRESETS[gpu]
    for m in range(1, 4097):
        lowered = problem(f"{m}x{n_and_k}")
        launches = kernels.launches(lowered, device, first_choice(lowered, device).config)
        variants.update(map(compiler.variant_of, launches))
    assert len(variants) <= 16


def test_every_shipped_record_is_legal_and_is_for_a_suites_shape():
    shipped = selection.shipped_records()
    assert not shipped.complaints
    found = set()
    for case in RUNNABLE + [replace(case, dtype="ieee") for case in shapes.suite("fp32")]:
        lowered = case.problem()
        for record in shipped.near(Key.of(lowered, H100), lowered.m):
            if record.m == lowered.m:
                assert kernels.why_illegal(lowered, H100, record.config) is None
                found.add(record)
    assert found == set(shipped.all)
    assert len(found) == len(shipped.current())


@pytest.mark.parametrize(
    "sample", sorted(SAMPLES.glob("configs-*.txt")), ids=lambda path: path.name
)
def test_released_config_strings_still_run(sample):
    """A program may have pinned any of these."""
    for line in sample.read_text().splitlines():
        dtype, config, *sizes = line.split()
        shape, batch, *op = sizes or ("4096x4096x4096", "1")
        dtype, _, layout = dtype.partition(":")
        op = "".join(op) or "mm"
        lowered = problem(shape, dtype=dtype, layout=layout or "nt", batch=batch, op=op)
        if isinstance(
            kernels.why_illegal(lowered, H100, pinned := Config.parse(config)), kernels.Lacking
        ):
            with pytest.warns(UserWarning, match="another is used"):
                assert first_choice(lowered, requested=pinned).source != "config"
        else:
            assert first_choice(lowered, requested=pinned).config == pinned
