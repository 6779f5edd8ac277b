"""The kernel's shared memory, which it lays out itself because a launch chooses the sizes.

    | Triton's own | barriers | stage 0: a, b | stage 1 | ... | each consumer's store buffers |

Each stage has two barriers. TMA signals `full` when the bytes have landed. The consumers signal
`empty` when they have read them, in every program that multicasts into the stage.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from triton_gemm.kernels.hopper.cluster import configs, geometry, ptx
from triton_gemm.kernels.hopper.cluster.scheduler import Schedule
from triton_gemm.kernels.launch import TRITONS_SHARED_BYTES
from triton_gemm.kernels.resources import BARRIER_BYTES

BARRIER = gl.constexpr(8)  # bytes
_STAGES = gl.constexpr(configs.MOST_STAGES)

FULL = gl.constexpr(TRITONS_SHARED_BYTES)
EMPTY = FULL + BARRIER * _STAGES
TURN = EMPTY + BARRIER * _STAGES  # in ping-pong, for each consumer: it may use the tensor cores
DRAINED = TURN + BARRIER * 2  # in split-K: no program of the tile still reads its stages
RECEIVED = DRAINED + BARRIER  # in split-K, for each consumer: its partial sums have landed
DATA = gl.constexpr(BARRIER_BYTES)

ROW_BYTES = gl.constexpr(geometry.ROW_BYTES)
BUFFER_BYTES = gl.constexpr(geometry.BUFFER_BYTES)


@gluon.jit
def at(offset: gl.tensor) -> gl.tensor:
    return ptx.read("global_smem") + offset


@gluon.jit
def init_barriers(warp: gl.tensor, schedule: Schedule, traits: gl.constexpr) -> None:
    """For one lane each of warps 2 and 3. A warp makes only one barrier at a time, so if each lane
    took one, the compiler's loop over the lanes would delay the first load by a microsecond."""
    first = at(gl.where(warp == 2, FULL, EMPTY))
    # Both producers arrive on `full`. Each consumer of each neighbour arrives on `empty`.
    arrivals = gl.where(warp == 2, 2, traits.cooperating << schedule.sharing_bits)
    for group in gl.static_range(0, _STAGES, 4):
        if group < schedule.stages:
            for stage in gl.static_range(group, group + 4):
                ptx.init_barrier(first + BARRIER * stage, arrivals)
    if traits.ping_pong:
        ptx.init_barrier(at(TURN + BARRIER * (warp - 2)), gl.to_tensor(128))
    if traits.may_split and warp == 2 and schedule.splits > 1:
        ptx.init_barrier(at(DRAINED), 4 * traits.cooperating * schedule.splits)  # each warp
        for consumer in gl.static_range(gl.constexpr(traits.cooperating)):
            ptx.init_barrier(at(RECEIVED + BARRIER * consumer), gl.to_tensor(1))
    ptx.publish_barriers()
