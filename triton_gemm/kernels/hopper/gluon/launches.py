"""The Gluon kernel's arguments. Importing this module imports Gluon."""

from dataclasses import replace
from itertools import zip_longest

from triton_gemm.core.device import Device
from triton_gemm.core.operand import Operand
from triton_gemm.core.problem import Problem
from triton_gemm.kernels import groups, split_k
from triton_gemm.kernels.addressing import strided
from triton_gemm.kernels.arithmetic import accumulator_dtype
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.epilogue import epilogue_arguments
from triton_gemm.kernels.hopper import descriptors, edges, launch_chunks
from triton_gemm.kernels.hopper.gluon.arguments import Schedule
from triton_gemm.kernels.hopper.gluon.kernel import gluon_gemm
from triton_gemm.kernels.hopper.gluon.mainloops import SPLIT_FP32, mainloop_for
from triton_gemm.kernels.hopper.gluon.schedulers import scheduler_for
from triton_gemm.kernels.hopper.gluon.traits import (
    WARPGROUP,
    KernelTraits,
    supports_stream_k,
    traits_of,
)
from triton_gemm.kernels.hopper.split_fp32.split import PARTS
from triton_gemm.kernels.launch import ABSENT, Argument, Constant, Launch
from triton_gemm.kernels.scales import scales_argument
from triton_gemm.kernels.scheduler import Tiling, even_programs, order_of, uses_pdl
from triton_gemm.kernels.stream_k import StreamK

_RAGGED = {"": (), "m": ("out",), "k": ("a", "b")}  # by the side that offsets divide


def launches(
    problem: Problem, device: Device, config: Config, label: Constant, split: Argument = ()
) -> list[Launch]:
    """One launch for each chunk. Any swap of the operands has been made already.

    For float32, `split` is the `SplitOperands`, and a and b have a first batch dimension of parts.
    """
    traits, tiling = traits_of(problem, device, config), Tiling.of(problem, config)
    stream_k = StreamK.for_problem(problem, config, device.sm_count * config.option("stream"))
    size, dtype = traits.rows * traits.block_n, accumulator_dtype(problem, device)
    workspace = split_k.workspace(problem, stream_k, traits.cooperating, size, dtype)
    may_split = supports_stream_k(config) and not problem.groups
    uses_pointers = traits.mirrors or not traits.store.buffers
    arguments: dict[str, Argument] = {
        **_descriptors(problem, traits, (PARTS, *problem.batch) if split else problem.batch),
        "out_strided": strided(problem.out, wide=False) if uses_pointers else ABSENT,
        "workspace": workspace.argument if may_split else ABSENT,
        "scheduler": Constant(scheduler_for(problem)),
        "mainloop": Constant(SPLIT_FP32 if split else mainloop_for(problem)),
        "mainloop_args": split or scales_argument(problem),
        **epilogue_arguments(problem),
        "traits": Constant(traits),
        "label": label,
    }
    programs = min(device.sm_count, stream_k.units)
    if stream_k.splits == 1 and not problem.groups:
        programs = even_programs(tiling.tiles, programs)
    launch = Launch(
        gluon_gemm, programs, arguments, WARPGROUP, 1, uses_pdl(device),
        workspace.scratch_bytes, workspace.counters, traits.roles.starting_registers,
    )  # fmt: skip
    # Tiles of float32 may take different routes, and so differ in their last bits.
    shifts = () if split else edges.argument(problem, config, stream_k.whole_tiles)
    rest = problem.batch, order_of(problem, config), shifts, groups.argument(problem), problem.m
    return [
        launch.given(schedule=Schedule(stream_k.up_to(chunk.stop), chunk.start, *rest))
        for chunk in launch_chunks.of(problem, device, config, stream_k.whole_tiles, programs)
    ]


def _descriptors(
    problem: Problem, traits: KernelTraits, operand_batch: tuple[int, ...]
) -> dict[str, Argument]:
    def described(name: str, x: Operand | None, rows: int, cols: int, loads: bool) -> Argument:
        if x is None or not cols:
            return ABSENT
        if name.partition("_")[0] in _RAGGED[traits.grouped]:
            return descriptors.describe_ragged(x, rows, cols)
        found = descriptors.describe(x, operand_batch if loads else problem.batch, rows, cols)
        rounds = loads and problem.precision == "tf32"
        return replace(found, rounds_to_tf32=True) if rounds else found

    store, wide = traits.store, traits.widths[0] // traits.col_products
    narrow = traits.block_n // traits.col_products - wide
    a_up, b_up = (problem.up, None) if problem.up_is_left else (None, problem.up)
    out, *outputs = (problem.out, *problem.outputs) if store.buffers else (None,)
    assert len(outputs) <= 2, "the kernel has descriptors for two outputs"
    outputs = [] if traits.mirrors else outputs  # they leave by pointers
    staged = problem.inputs[store.staged] if store.staged >= 0 else None
    mirror = out.transposed() if out and traits.mirrors else None
    names = "staged", "mirror", "out", "output0", "output1"
    results = zip_longest(names, (staged, mirror, out, *outputs))

    blocks: dict[str, tuple[Operand | None, int, int, bool]] = {}
    for name, x in (("a", problem.a), ("a_up", a_up)):
        blocks[name] = x, store.rows, traits.block_k, True
    for name, x in (("b", problem.b), ("up", b_up)):
        blocks[f"{name}_wide"] = x, traits.block_k, wide, True
        blocks[f"{name}_narrow"] = x, traits.block_k, narrow, True
    for name, x in results:
        blocks[f"{name}_wide"] = x, store.rows, store.subtile_n, False
        blocks[f"{name}_narrow"] = x, store.rows, store.last_subtile_n, False
    return {name: described(name, *block) for name, block in blocks.items()}
