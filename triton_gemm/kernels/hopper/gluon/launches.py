"""The Gluon kernel's arguments. Importing this module imports Gluon."""

from dataclasses import replace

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
from triton_gemm.kernels.hopper.gluon.traits import WARPGROUP, KernelTraits, can_stream, traits_of
from triton_gemm.kernels.hopper.split_fp32.split import PARTS
from triton_gemm.kernels.launch import ABSENT, Argument, Constant, Launch
from triton_gemm.kernels.scales import scales_argument
from triton_gemm.kernels.scheduler import Tiling, even_programs, tile_order, uses_pdl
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
    arguments: dict[str, Argument] = {
        **_operand_descriptors(
            problem, traits, (PARTS, *problem.batch) if split else problem.batch
        ),
        **_result_descriptors(problem, traits),
        "out_strided": ABSENT if traits.store.buffers else strided(problem.out, wide=False),
        "workspace": workspace.argument if can_stream(config) and not problem.groups else ABSENT,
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
    rest = problem.batch, tile_order(tiling, config), shifts, groups.argument(problem), problem.m
    return [
        launch.given(schedule=Schedule(stream_k.up_to(chunk.stop), chunk.start, *rest))
        for chunk in launch_chunks.of(problem, device, config, stream_k.whole_tiles, programs)
    ]


def _operand_descriptors(
    problem: Problem, traits: KernelTraits, batch: tuple[int, ...]
) -> dict[str, Argument]:
    def described(role: str, x: Operand | None, *block: int) -> Argument:
        if x is None or not all(block):
            return ABSENT
        if role in _RAGGED[traits.grouped]:
            return descriptors.describe_ragged(x, *block)
        descriptor = descriptors.describe(x, batch, *block)
        return (
            replace(descriptor, rounds_to_tf32=True) if problem.precision == "tf32" else descriptor
        )

    a_up, b_up = (problem.up, None) if problem.up_is_left else (None, problem.up)
    wide = traits.widths[0] // traits.col_weights
    narrow = traits.block_n // traits.col_weights - wide
    return {
        "a": described("a", problem.a, traits.store.rows, traits.block_k),
        "a_up": described("a", a_up, traits.store.rows, traits.block_k),
        "b_wide": described("b", problem.b, traits.block_k, wide),
        "b_narrow": described("b", problem.b, traits.block_k, narrow),
        "up_wide": described("b", b_up, traits.block_k, wide),
        "up_narrow": described("b", b_up, traits.block_k, narrow),
    }


def _result_descriptors(problem: Problem, traits: KernelTraits) -> dict[str, Argument]:
    store = traits.store
    stored = [problem.out, *problem.outputs] if store.buffers else []
    tensors = dict(zip(("out", "output0", "output1"), stored, strict=False))
    assert len(tensors) == len(stored), "the kernel has descriptors for two outputs"
    if store.staged >= 0:
        tensors["staged"] = problem.inputs[store.staged]
    found: dict[str, Argument] = {}
    for name in ("out", "output0", "output1", "staged"):
        for width, cols in (("wide", store.subtile_n), ("narrow", store.last_subtile_n)):
            if name not in tensors or not cols:
                found[f"{name}_{width}"] = ABSENT
            elif name in _RAGGED[traits.grouped]:
                found[f"{name}_{width}"] = descriptors.describe_ragged(
                    tensors[name], store.rows, cols
                )
            else:
                found[f"{name}_{width}"] = descriptors.describe(
                    tensors[name], problem.batch, store.rows, cols
                )
    return found
