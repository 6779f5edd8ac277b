"""The cluster kernel's arguments. Importing this module imports Gluon."""

from dataclasses import replace

from torch import float32

from triton_gemm.core.device import Device
from triton_gemm.core.operand import Operand
from triton_gemm.core.problem import Problem
from triton_gemm.formats.packed import PANEL, Packing
from triton_gemm.kernels.addressing import strided
from triton_gemm.kernels.arguments import label
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.epilogue import epilogue_arguments
from triton_gemm.kernels.hopper import descriptors, edges, launch_chunks
from triton_gemm.kernels.hopper.cluster import configs, mainloop
from triton_gemm.kernels.hopper.cluster.geometry import (
    BOX,
    ROW_BYTES,
    SUBTILE_N,
    Arrangement,
    Geometry,
)
from triton_gemm.kernels.hopper.cluster.kernel import cluster_gemm
from triton_gemm.kernels.hopper.cluster.packed_loads import Weights
from triton_gemm.kernels.hopper.cluster.producer import Loads
from triton_gemm.kernels.hopper.cluster.scheduler import Schedule
from triton_gemm.kernels.hopper.cluster.traits import ClusterTraits
from triton_gemm.kernels.hopper.gluon.traits import WARPGROUP
from triton_gemm.kernels.launch import ABSENT, Argument, Constant, Descriptor, Launch
from triton_gemm.kernels.resources import WGMMA_ROWS
from triton_gemm.kernels.scales import scales_argument
from triton_gemm.kernels.scheduler import MAX_COUNT, uses_pdl

_EVICT_NORMAL, _EVICT_FIRST = 0x10000000, 0x12F00000  # the high halves of createpolicy's results
_PREFETCHED_STEPS = 6
# The share of L2 that a quantised weight is prefetched into. More would slow the kernel before.
_PREFETCHED_SHARE = 0.1


def launches(problem: Problem, device: Device, config: Config) -> list[Launch]:
    """One launch for each chunk."""
    t = Arrangement.of(problem, config)
    g = Geometry.of(t, problem, device)
    oriented = problem.transposed() if t.swapped else problem
    traits = ClusterTraits.of(oriented, config, t)
    a, b, out = oriented.a, oriented.b.transposed(), oriented.out
    b_descriptor, b_loads = _operand(b, g.width, traits.b_in_boxes, g.units_down, t.cluster_rows)
    of_a: dict[str, Argument]
    if problem.packing:
        of_a, a_loads = _packed_weights(problem, problem.packing, device, config, t, g)
        b_loads = b_loads._replace(step_bytes=2 * b_loads.step_bytes)
    else:
        whole, a_loads = _operand(a, t.rows, traits.a_in_boxes, g.units_across, t.cluster_width)
        of_a = {"a": whole, "weights": ()}
    b_narrow = replace(b_descriptor, box=(config.block_k, g.width % BOX or BOX))
    shown = label(problem, configs.with_width(config, traits.widths[-1])).value
    arguments: dict[str, Argument] = {
        **of_a,
        "b": b_descriptor,
        "b_narrow": b_narrow if traits.b_in_boxes else ABSENT,
        **_results(out, g.width, traits),
        "loads": (a_loads, b_loads),
        "scales": scales_argument(oriented),
        **epilogue_arguments(oriented),
        "loop": Constant(mainloop.assembly(traits)),
        "traits": Constant(traits),
        "name": Constant(f"cluster_gemm_{shown}"),
    }
    size = t.cluster_rows * t.cluster_width * g.splits
    launch = Launch(
        cluster_gemm, g.clusters * size, arguments, WARPGROUP, 1, uses_pdl(device),
        max_registers=traits.starting_registers, cluster=size, shared_bytes=g.shared_bytes,
    )  # fmt: skip
    schedule = _schedule(oriented, config, t, g, traits)
    fitted = configs.with_width(config, g.width)
    return [
        launch.given(schedule=schedule._replace(first_unit=chunk.start, end_unit=chunk.stop))
        for chunk in launch_chunks.of(problem, device, fitted, schedule.end_unit, g.clusters, size)
    ]


def _schedule(
    problem: Problem, config: Config, t: Arrangement, g: Geometry, traits: ClusterTraits
) -> Schedule:
    if traits.out_transposed:
        first, second, stacked = g.units_across, g.units_down, t.cluster_width
    else:
        first, second, stacked = g.units_down, g.units_across, t.cluster_rows
    # Consecutive clusters tend to land in one GPC, which merges their requests for the same line.
    # So in a single wave, they share the operand that multicast does not.
    is_crosswise = g.waves == 1 and stacked == t.cluster_rows * t.cluster_width > 1
    order = first, second, 1 if is_crosswise else min(config.option("group") // stacked, first)

    last_row = last_col = MAX_COUNT
    if edges.may_shift(problem) and not problem.packing:  # a block's rows cannot be shifted
        # Only the result's contiguous side needs to stay aligned
        down, across = (edges.UNIT.value, 1) if traits.out_transposed else (1, edges.UNIT.value)
        if problem.epilogue.is_by_blocks:  # or a row reduction would count some columns twice
            across = t.unit
        last_row = edges.last_start(problem.a, t.rows, down).value
        last_col = edges.last_start(problem.b.transposed(), g.width, across).value
    row_bits, width_bits = t.cluster_rows.bit_length() - 1, t.cluster_width.bit_length() - 1
    return Schedule(
        0, first * second, g.clusters, order, g.width, last_row, last_col,
        row_bits + width_bits, row_bits, g.splits, -(-(2**16) // g.splits),
        g.steps // g.splits, g.steps % g.splits, g.stages, g.stage_bytes, g.buffers,
    )  # fmt: skip


def _operand(
    operand: Operand, side: int, in_boxes: bool, clusters: int, sharing: int
) -> tuple[Descriptor, Loads]:
    """`operand` has K as its columns. Each block is read by `clusters`, of `sharing` programs."""
    # A box with no rows past the edge is faster. What stays in their place gives unused results.
    rows, boxes = (BOX, -(-side // BOX)) if in_boxes else (min(side, operand.rows), 1)
    block_k = ROW_BYTES // operand.dtype.itemsize
    descriptor = descriptors.describe(operand, (), BOX, block_k)
    policy = _EVICT_FIRST if clusters == 1 else _EVICT_NORMAL
    loads = Loads(
        (side if in_boxes else rows) * ROW_BYTES,
        boxes,
        policy,
        clusters * sharing,
        _PREFETCHED_STEPS,
    )
    return replace(descriptor, box=(rows, block_k), rounds_to_tf32=operand.dtype == float32), loads


def _packed_weights(
    problem: Problem, packing: Packing, device: Device, config: Config, t: Arrangement, g: Geometry
) -> tuple[dict[str, Argument], Loads]:
    """While the previous kernel ends, the first wave prefetches its first steps."""
    pointers = tuple(strided(x).pointer for x in (problem.b, problem.up) if x)
    weights = Weights(pointers, (problem.n - 1) // PANEL, g.steps)
    step_bytes = t.rows // PANEL * packing.block_bytes
    # Only the first tokens' tiles prefetch. A wave has one in each column of a rasterisation group.
    one_in = g.units_across if g.waves == 1 else min(g.units_across, config.option("group"))
    prefetching = max(g.clusters * t.cluster_rows * g.splits // one_in, 1)
    steps = int(_PREFETCHED_SHARE * device.l2_bytes) // (prefetching * step_bytes)
    policy = _EVICT_FIRST if g.units_across == 1 else _EVICT_NORMAL
    return {"a": ABSENT, "weights": weights}, Loads(step_bytes, 1, policy, g.units_across, steps)


def _results(out: Operand, width: int, traits: ClusterTraits) -> dict[str, Argument]:
    if not traits.stores_by_tma:
        return {"out": ABSENT, "out_narrow": ABSENT, "out_pointers": strided(out, wide=False)}
    whole = descriptors.describe(out, (), WGMMA_ROWS, SUBTILE_N)
    if traits.out_transposed:
        narrow = replace(whole, box=(width % SUBTILE_N or SUBTILE_N, WGMMA_ROWS))
    else:
        narrow = descriptors.describe(out, (), WGMMA_ROWS, SUBTILE_N // 2)
    return {"out": whole, "out_narrow": narrow, "out_pointers": ()}
