"""compute-sanitizer. As a module, this file is the program that it watches."""

import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch

import reference_cuda
import triton_gemm as tg
from tests import losses, packed
from tests.layers import EAGER
from tests.quantised import Scaled, assert_grouped
from tests.support import ROOT, assert_exact, chunks_in, integers, launches_of
from triton_gemm import dispatch
from triton_gemm.core import fallback
from triton_gemm.core.call import Call
from triton_gemm.dispatch import planning, plans
from triton_gemm.kernels.hopper import launch_chunks, split_fp32
from triton_gemm.loss import logits, sums
from triton_gemm.tuning import cost_model

pytestmark = pytest.mark.own_process

# Each tensor ends where its allocation does, so the first byte past an edge is caught.
WORKLOADS = {
    "aligned": lambda: (integers(264, 1032), integers(136, 1032).T),
    "batched": lambda: (integers(3, 72, 136).mT, integers(3, 72, 40)),
    "unaligned": lambda: (integers(131, 67), integers(67, 45)),
    "thin": lambda: (integers(3, 1, 133), integers(3, 7, 133).mT),
    "float32": lambda: (integers(2, 1, 35, 19).float(), integers(3, 19, 79).float()),
    "planes": lambda: (integers(2, 133, 262).float(), integers(2, 262, 77).float().triu()),
    "float64": lambda: (integers(35, 18).double(), integers(78, 18).double().T),
}
OTHERS = [
    "epilogues", "scaled", "grouped", "chunks", "clusters", "cluster_edges", "packed", "loss",
    "less_work",
]  # fmt: skip


def sanitize(workload, tool="memcheck"):
    if shutil.which("compute-sanitizer") is None:
        pytest.skip("needs compute-sanitizer, from the CUDA toolkit")
    options = [f"--tool={tool}", "--error-exitcode=9", "--report-api-errors=no"]
    options += ["--target-processes=application-only"]
    options += ["--padding=256"] if tool == "memcheck" else []
    return subprocess.run(
        ["compute-sanitizer", *options, sys.executable, "-m", __name__, workload],
        cwd=ROOT,
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("workload", WORKLOADS)
def test_every_binary_is_clean(workload):
    # Fill Triton's cache first, so that the watched child starts no compiler.
    run_every_binary(*WORKLOADS[workload]())
    done = sanitize(workload)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ERROR SUMMARY: 0 errors" in done.stdout


@pytest.mark.parametrize("name", OTHERS)
def test_the_other_products_are_clean(name):
    globals()[f"run_{name}"]()
    done = sanitize(name)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ERROR SUMMARY: 0 errors" in done.stdout


@pytest.mark.parametrize("name", ["clusters", "packed"])
def test_the_cluster_kernels_barriers_are_used_rightly(name):
    globals()[f"run_{name}"]()
    done = sanitize(name, "synccheck")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ERROR SUMMARY: 0 errors" in done.stdout


@pytest.mark.usefixtures("ladder")
@pytest.mark.parametrize(
    ("tool", "clean"), [("memcheck", "SUMMARY: 0 errors"), ("racecheck", "SUMMARY: 0 hazards")]
)
def test_every_rung_is_clean(tool, clean):
    done = sanitize("ladder", tool)
    assert done.returncode == 0, done.stdout + done.stderr
    assert clean in done.stdout


def test_a_planted_overrun_is_caught():
    assert "Invalid __global__ write" in sanitize("planted").stdout


def run_every_binary(a, b):
    configs = {c.unordered: c for c in tg.configs(tg.matmul, a, b)}.values()
    for config in configs:
        assert_exact(tg.matmul(a, b, config=config).cpu(), a.cpu(), b.cpu())
        if config.kernel == "planes":  # tiles that stay unsplit
            large = a * 2.0**110
            assert_exact(tg.matmul(large, b, config=config).cpu(), large.cpu(), b.cpu())


def run_less_work():
    """Symmetric products that leave by TMA and by pointers, complex ones, and runs of K."""
    for x in (integers(328, 1032), integers(2, 1032, 136).mT, integers(133, 262).float()):
        configs = tg.configs(tg.matmul, x, x.mT)[::-1]
        for config in {(c.kernel, c.block_n % 64 > 0): c for c in configs}.values():
            assert_exact(tg.matmul(x, x.mT, config=config).cpu(), x.cpu(), x.mT.cpu())

    a, b = (torch.view_as_complex(integers(1031, n, 2).float()) for n in (67, 45))
    expected = (a.mH.cpu().cdouble() @ b.cpu().cdouble()).cfloat()
    with mock.patch.object(split_fp32, "scratch_limit", return_value=22 * 2**20):
        configs = {c.kernel: c for c in tg.configs(tg.mm, a.mH, b)[::-1]}
        assert chunks_in(launches_of(configs["planes"], a.mH, b)) > 1
        for config in configs.values():
            assert torch.equal(tg.mm(a.mH, b, config=config).cpu(), expected)


def run_packed():
    """Each format in both kernels, with three panels and a K that ends within a block."""
    x = integers(37, 328, dtype=torch.bfloat16)
    for scheme in packed.SCHEMES:
        weight, dense = packed.known(136, 328, *scheme)
        expected = x.cpu().double() @ dense.cpu().double().T
        for config in packed.one_of_each_binary(tg.linear, x, weight):
            packed.assert_equal(tg.linear(x, weight, config=config).cpu(), expected, config)
        packed.assert_equal(weight.dequantize(), dense)
    gated = tg.gated_linear(x, weight, weight, activation="relu")
    packed.assert_equal(gated.cpu(), (expected.relu() * expected).float())
    for format in ("int8", "fp8"):
        result = tg.linear(x, tg.quantize(dense, format, activations=format)).cpu()
        assert (result - expected).norm() < 0.1 * expected.norm()


def run_loss():
    """Ragged in every way, with sums that overlay the gradient, and a target out of range."""
    with (
        mock.patch.object(logits, "CHUNK_BYTES", 1),
        mock.patch.object(sums, "FEWEST_TO_OVERLAY", 1),
    ):
        for reduction in ("mean", "none"):
            tensors = losses.layer(301, 1001, 136, spread=50, bias=True)
            assert (
                losses.outcome(losses.ours, tensors, 0.3, reduction=reduction)[2].isfinite().all()
            )
            tensors[3][:2] = torch.tensor([1001, -5])
            assert losses.outcome(losses.ours, tensors, reduction=reduction)[2].isnan().all()


def run_epilogues():
    """The best config of each family, storing what backward needs as well."""
    for m, n, k, dtype in [
        (136, 72, 264, torch.half),
        (1, 45, 67, torch.half),
        (131, 77, 262, torch.float),
    ]:
        shapes = (m, k), (n, k), (n,), (m, n)
        x, weight, bias, residual = (integers(*shape, dtype=dtype) for shape in shapes)
        for op, args, options in (
            (tg.linear, (weight, bias), {"activation": "relu", "residual": residual}),
            (tg.gated_linear, (weight, weight, bias, bias), {"activation": "relu"}),
        ):
            expected = EAGER[op](x.double(), *(arg.double() for arg in args), **options).to(dtype)
            for config in {c.kernel: c for c in tg.configs(op, x, *args, **options)[::-1]}.values():
                assert torch.equal(
                    op(x.requires_grad_(), *args, **options, config=config), expected
                )


def run_scaled():
    for form, k in [("block", 272), ("row", 131)]:
        call = Scaled(form, 67, 136, k).having(bias=integers(136))
        call.a, call.b = call.a.clone(), call.b.T.clone().T
        call.scales = [scale.clone() for scale in call.scales]
        for config in {(c.kernel, c.block_m): c for c in call.configs()[::-1]}.values():
            assert torch.equal(call(config=config), call.expected())


def run_grouped():
    """With offsets that fall and pass the end too."""
    for offsets in ([1, 1, 130], [90, -7, 2**31 - 1]):
        offsets = torch.tensor(offsets, dtype=torch.int32, device="cuda")
        for n in (136, 45):
            a, b = integers(200, 72), integers(3, n, 72).mT
            configs = tg.configs(tg.grouped_mm, a, b, offsets)[::-1]
            for config in {(c.kernel, c.block_m > 64): c for c in configs}.values():
                assert_grouped(a, b, offsets, config=config)
        a, b = integers(200, 136).T, integers(200, 72)
        call = planning.examine(gradient := Call((a, b, offsets), op="grouped_mm"))
        for config in {c.kernel: c for c in cost_model.rank(call.problem, call.device)}.values():
            result = dispatch.multiply(gradient._replace(config=config))
            assert torch.equal(result, fallback.group_by_group(a, b, offsets.tolist()))


def run_chunks():
    a, b = integers(3080, 1032), integers(3080, 1032).T
    configs = {(c.kernel, c.option("stream")): c for c in tg.configs(tg.matmul, a, b)[::-1]}
    with mock.patch.object(launch_chunks, "_wanted", return_value=3):
        for config in map(configs.get, [("tma", 0), ("gluon", 0), ("gluon", 1), ("cluster", 0)]):
            assert chunks_in(launches_of(config, a, b)) > 1
            assert torch.equal(tg.matmul(a, b, config=config), (a.float() @ b.float()).half())


def run_clusters():
    """Each design where it splits K or has one wave, and each binary where it has several waves."""
    for m, n, k, each in [(133, 200, 584, "unordered"), (2501, 2120, 136, "binary")]:
        a, b = integers(m, k), integers(n, k).T
        expected = (a.double() @ b.double()).half()
        found = [c for c in tg.configs(tg.matmul, a, b) if c.kernel == "cluster"]
        found = [c for c in found if each == "unordered" or c.option("cluster_n") == 2]
        for config in {getattr(c, each): c for c in found}.values():
            assert torch.equal(tg.matmul(a, b, config=config), expected)


def run_cluster_edges():
    """b's narrow last box, and float32 results, in each binary, with and without split-K."""
    boxed = integers(584, 136).T, integers(584, 200)
    for (a, b), options in [
        (boxed, {}),
        ((integers(133, 584).float(), integers(197, 584).float().T), {"precision": "tf32"}),
    ]:
        found = [c for c in tg.configs(tg.matmul, a, b, **options) if c.option("fit_m")]
        for config in {(c.binary, c.option("cluster_k") > 0): c for c in found}.values():
            assert_exact(tg.matmul(a, b, config=config, **options).cpu(), a.cpu(), b.cpu())


def run_every_rung():
    for m, n, k in [(35, 79, 19), (131, 259, 85), (132, 260, 100), (1, 4, 4)]:
        a, b, c = (integers(*shape).float() for shape in ((m, k), (k, n), (m, n)))
        for name in reference_cuda.variants():
            result = reference_cuda.sgemm(name, a, b, c.clone(), beta=1)
            assert_exact(result.cpu() - c.cpu(), a.cpu(), b.cpu())


def overrun_the_output():
    a = integers(31, 31)
    tg.mm(a, a)
    (plan,) = plans.held()
    plan.run((a, a), integers(30, 31))
    torch.cuda.synchronize()


if __name__ == "__main__":
    if sys.argv[1] == "planted":
        overrun_the_output()
    elif sys.argv[1] in OTHERS:
        globals()[f"run_{sys.argv[1]}"]()
    elif sys.argv[1] == "ladder":
        run_every_rung()
    else:
        run_every_binary(*WORKLOADS[sys.argv[1]]())
