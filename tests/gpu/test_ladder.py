"""Every rung of the CUDA ladder, and its place in the benchmark."""

import math
import shutil

import pytest
import torch

import reference_cuda
from reference_cuda import library, sgemm
from tests.support import assert_exact, assert_only_wrote, assert_right, integers, nans, normal
from triton_gemm.cli import main
from triton_gemm.report.results import Run

pytestmark = pytest.mark.usefixtures("ladder")
each_rung = pytest.mark.parametrize("name", reference_cuda.variants())


def placed(values, offset=0):
    """A contiguous float32 copy in NaN-filled memory, `offset` floats past an aligned address."""
    memory = nans(values.numel() + 2048, dtype=torch.float32)
    return memory[1024 + offset :][: values.numel()].view(values.shape).copy_(values)


@each_rung
def test_any_size(name):
    sizes = [(35, 79, 19), (1, 1, 1), (128, 256, 64), (129, 257, 65), (260, 516, 100), (3, 4, 4)]
    sizes += [(5, 8, k) for k in (0, 7, 8, 12, 16, 17, 20, 32, 48, 80)] + [(0, 4, 4), (4, 0, 4)]
    for m, n, k in sizes:
        a, b, c = placed(integers(m, k)), placed(integers(k, n)), placed(nans(m, n))
        assert sgemm(name, a, b, c) is c  # with beta 0, c's NaNs are not read
        assert_exact(c, a, b)
        assert_only_wrote(c)


@each_rung
@pytest.mark.parametrize("offsets", [(0, 0, 0), (1, 0, 0), (0, 2, 0), (0, 0, 3)])
def test_alpha_and_beta_from_any_base(name, offsets):
    a, b, c = map(placed, (integers(132, 36), integers(36, 260), integers(132, 260)), offsets)
    expected = 0.5 * (a.double() @ b.double()) - 2 * c.double()
    assert torch.equal(sgemm(name, a, b, c, alpha=0.5, beta=-2).double(), expected)
    assert_only_wrote(c)


@each_rung
@pytest.mark.parametrize(("m", "n", "k"), [(2100, 2308, 1028), (1031, 1201, 2053)])
def test_the_error_rule(name, m, n, k):
    a, b = normal(m, k, dtype=torch.float32), normal(k, n, dtype=torch.float32)
    result = sgemm(name, a, b)
    assert_right(result, a, b)
    assert torch.equal(sgemm(name, a, b), result)


@each_rung
def test_a_nan_stays_in_its_row(name):
    a, b = integers(130, 52).float(), integers(52, 132).float()
    a[129, 20] = math.nan
    result = sgemm(name, a, b)
    assert result[129].isnan().all()
    assert_exact(result[:129], a[:129], b)


@each_rung
def test_the_current_stream(name):
    a, b, later = integers(64, 64).float(), integers(64, 64).float(), integers(64, 64, seed=1)
    sgemm(name, a, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**7)
        result = sgemm(name, a.copy_(later), b)
    torch.cuda.synchronize()
    assert_exact(result, later, b)


def test_more_rows_than_a_grid_is_high_and_offsets_past_32_bits():
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of free GPU memory")
    a, b = torch.ones(2**24 + 8, 4, device="cuda"), integers(4, 132).float()
    a[-300:] = integers(300, 4)
    c = torch.empty(len(a), 132, device="cuda")
    for name in reference_cuda.variants():
        sgemm(name, a, b, c.fill_(math.nan))
        assert not c.amax().isnan()
        assert_exact(c[-400:], a[-400:], b)


def test_a_failed_launch_raises():
    launch = library.entry_point(
        "naive", int("".join(map(str, torch.cuda.get_device_capability())))
    )
    assert b"invalid configuration" in launch(0, 0, 0, 2**31 - 1, 2**31 - 1, 0, 1, 0, 0)


def test_the_rungs_join_a_float32_race_in_any_layout(tmp_path):
    assert (
        main(["bench", "72x40x56", "--dtype=fp32", "--batch=2", "--cuda", f"--out={tmp_path}"]) == 0
    )
    (result,) = Run.load(tmp_path / "results.json").results
    names = [entry.name for entry in result.entries if entry.right and entry.time_us]
    assert names == ["torch", "triton_gemm", *(f"cuda {x}" for x in reference_cuda.variants())]


@pytest.mark.own_process
def test_counters_show_that_padding_and_swizzling_remove_the_conflicts(tmp_path, capsys):
    if shutil.which("ncu") is None:
        pytest.skip("needs Nsight Compute")
    # One block, so that no other's global loads contend for the banks and count as conflicts.
    main(["bench", "128x128x1024", "--dtype=fp32", "--cuda", "--counters", f"--out={tmp_path}"])
    if "ERR_NVGPUCTRPERM" in capsys.readouterr().out:
        pytest.skip("this user may not read the GPU's counters")
    (result,) = Run.load(tmp_path / "results.json").results
    found = {entry.name.removeprefix("cuda "): entry.counters for entry in result.entries}
    assert (
        found["naive"]["load_sectors_per_request"]
        > 5 * found["coalesced"]["load_sectors_per_request"]
    )
    for kind in ("load_bank_conflicts", "store_bank_conflicts"):
        for rung in ("padded", "swizzled"):
            assert found[rung][kind] < 0.1 * found["vectorized"][kind], found
    assert found["padded"]["store_sectors_per_request"] == 32
    assert found["swizzled"]["store_sectors_per_request"] == 16
