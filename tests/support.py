"""Operands and checks that the tiers share."""

import math
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

import triton_gemm as tg
from triton_gemm import api, kernels, runtime
from triton_gemm.core import reference
from triton_gemm.core.architecture import HOPPER
from triton_gemm.core.call import Call
from triton_gemm.core.device import PRESETS
from triton_gemm.dispatch import planning, plans
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.hopper import edges
from triton_gemm.kernels.launch import Multiple
from triton_gemm.tuning.store import Record, user_store
from triton_gemm.workloads.case import Case

ROOT = Path(__file__).parents[1]
SAMPLES = ROOT / "tests" / "samples"
DEVICE = "cpu" if runtime.INTERPRETING else "cuda"
H100 = PRESETS["h100"]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
SMALL_CONFIG = "pointer-16x16x16-warps1-stages2-group8"


def problem(shape, **fields):
    return Case.parse_shape(shape, **fields).problem()


def legal_configs(lowered, device):
    return [config for route in kernels.routes(lowered, device) for config in route.configs(device)]


# The families that take an ordinary product, and then the options that change how one works.
TILED = [
    *(route.family.name for route in kernels.routes(problem("256x256x256"), H100)),
    "pointer split",
    "gluon stream",
]
each_family = pytest.mark.parametrize("family", TILED)


def integers(*shape, dtype=torch.float16, seed=0):
    """Small enough that sums are exact, so that any wrong index shows."""
    generator = torch.Generator().manual_seed(seed + math.prod(shape))
    return torch.randint(-2, 3, shape, generator=generator).to(DEVICE, dtype)


def normal(*shape, dtype=torch.float16, seed=0):
    generator = torch.Generator(DEVICE).manual_seed(seed + math.prod(shape))
    return torch.randn(shape, generator=generator, device=DEVICE, dtype=dtype)


def nans(*shape, dtype=torch.float16):
    return torch.full(shape, math.nan, dtype=dtype, device=DEVICE)


def among_nans(values, layout="n", *, pad=8, offset=0):
    """A copy of `values` with NaN all around it. Rows (or with `t`, columns) are padded to a
    multiple of `pad` elements, and the base is `offset` elements past an aligned address."""
    if layout == "t":
        return among_nans(values.mT, pad=pad, offset=offset).mT
    *batch, rows, cols = values.shape
    shape = (*batch, rows + 2, (cols // pad + 1) * pad)
    margin = 64
    memory = nans(math.prod(shape) + 2 * margin + offset, dtype=values.dtype)
    return memory[margin + offset : -margin].view(shape)[..., :rows, :cols].copy_(values)


def assert_only_wrote(out):
    """For an `out` in NaN-filled memory: all of it was written, and nothing else."""
    memory = out.new_empty(0).set_(out.untyped_storage())
    assert (~memory.isnan()).sum() == out.numel()


def assert_exact(result, a, b):
    expected = (a.double() @ b.double()).to(result.dtype)
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


def assert_right(result, a, b, *, tf32=False):
    (verdict,) = reference.judge(Call((a, b)), [result], tf32=tf32)
    assert verdict.right, f"the error in norm is {verdict.error}"


def of_family(family, configs):
    """On Hopper the family must have some, and so in the interpreter, Gluon aside."""
    kernel, *wanted = family.split()
    ranked = [
        config
        for config in configs
        if config.kernel == kernel
        and all(config.option(name) == (name in wanted) for name in ("split", "stream", "repack"))
    ]
    device = runtime.device_for(torch.empty(0, device=DEVICE).device)
    if not ranked and (
        device.capability != HOPPER or (device.interpreted and kernel in ("gluon", "planes"))
    ):
        pytest.skip(f"the {kernel} kernel does not run here")
    if not ranked and kernel == "cluster":
        pytest.skip("the cluster kernel does not take such a product")
    assert ranked, f"none of {configs} is of {family}"
    return ranked


def configs_of(family, a, b, **options):
    """Best first."""
    return of_family(family, tg.configs(tg.matmul, a, b, **options))


def config_of(family, a, b, **options):
    return configs_of(family, a, b, **options)[0]


def launches_of(config, a, b, **options):
    call = api._examine(tg.matmul, (a, b), options)
    return kernels.launches(call.problem, call.device, config)


def stream_k_of(launch):
    """None for a kernel that never splits K."""
    schedule = launch.arguments.get("schedule")
    return getattr(schedule, "stream_k", launch.arguments.get("stream_k"))


def chunks_in(launches):
    """The launches of a persistent kernel."""
    return sum("schedule" in x.arguments or "end_tile" in x.arguments for x in launches)


def forced(family, a, b, **options):
    return tg.matmul(a, b, config=config_of(family, a, b, **options), **options)


@contextmanager
def tiles_unmoved():
    """The same binaries, with no tile over its neighbour. If the bits differ, those two race."""
    with (
        mock.patch.object(edges, "last_start", return_value=Multiple(2**30, edges.UNIT.value)),
        mock.patch.object(plans, "_plans", {}),
    ):
        yield


def record_for(a, b, config):
    lowered = planning.examine(Call((a, b))).problem
    return Record.measured(lowered, runtime.device_for(a.device), Config.parse(config), 1.0)


def save_record(a, b, config):
    user_store().save(record_for(a, b, config))


def run_python(*arguments, interpret=runtime.INTERPRETING, check=True, cwd=ROOT, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"} | variables
    if interpret:
        environment["TRITON_INTERPRET"] = "1"
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
