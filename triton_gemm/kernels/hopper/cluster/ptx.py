"""Hopper's instructions for clusters, barriers and TMA, one function each.

Gluon's own take buffers whose shapes are compiled in. These take plain addresses in shared memory,
so a launch can choose its tile, its stages and its cluster. Every thread that calls one runs it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

_LOAD = gl.constexpr("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes")


@gluon.jit
def run(asm: gl.constexpr, constraints: gl.constexpr, operands: gl.tuple) -> gl.tensor:
    """`$0` is a 32-bit result, which `asm` may leave unset. The operands are `$1` onward."""
    return gl.inline_asm_elementwise(
        "{" + asm + "}", "=r" + constraints, operands, gl.int32, False, 1
    )


@gluon.jit
def read(name: gl.constexpr) -> gl.tensor:
    """A special register, or the address of a variable."""
    return gl.inline_asm_elementwise("mov.u32 $0, " + name + ";", "=r", [], gl.int32, True, 1)


@gluon.jit
def warp() -> gl.tensor:
    """Within the program. The shuffle shows ptxas that all lanes agree."""
    return run("shfl.sync.idx.b32 $0, $1, 0, 31, 0xffffffff;", ",r", (read("%tid.x") >> 5,))


@gluon.jit
def is_elected() -> gl.tensor:
    """True in one lane of the warp, and always the same one."""
    return run(".reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 $0, 1, 0, p;", "", ()) != 0


@gluon.jit
def keep_rolled() -> None:
    """At the top of a loop that ptxas is not to unroll."""
    run('.pragma "nounroll";', "", ())


@gluon.jit
def exit_now() -> None:
    """At the end of a role. Triton would first gather the warps and hand their registers back."""
    run("exit;", "", ())


@gluon.jit
def in_peer(address: gl.tensor, rank: gl.tensor) -> gl.tensor:
    """The same place in the shared memory of the cluster's program `rank`."""
    return run("mapa.shared::cluster.u32 $0, $1, $2;", ",r,r", (address, rank))


@gluon.jit
def sync_cluster() -> None:
    """Every thread of the cluster must call it."""
    if read("%cluster_nctarank") > 1:
        run("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;", "", ())


@gluon.jit
def init_barrier(barrier: gl.tensor, arrivals: gl.tensor) -> None:
    run("mbarrier.init.shared::cta.b64 [$1], $2;", ",r,r", (barrier, arrivals))


@gluon.jit
def publish_barriers() -> None:
    """After `init_barrier`, and before `sync_cluster`."""
    run("fence.mbarrier_init.release.cluster;", "", ())


@gluon.constexpr_function
def waiting(barrier: str, phase: str) -> str:
    """The text of `wait`, for use inside longer assembly."""
    return (
        "{ .reg .pred over;"
        f" WAIT: mbarrier.try_wait.parity.shared::cta.b64 over, [{barrier}], {phase};"
        " @!over bra WAIT; }"
    )


@gluon.jit
def wait(barrier: gl.tensor, phase: gl.tensor) -> None:
    run(waiting("$1", "$2"), ",r,r", (barrier, gl.to_tensor(phase)))


@gluon.jit
def arrive_in_peer(barrier: gl.tensor, rank: gl.tensor) -> None:
    run("mbarrier.arrive.shared::cluster.b64 _, [$1];", ",r", (in_peer(barrier, rank),))


@gluon.jit
def arrive_expecting(barrier: gl.tensor, count: gl.tensor) -> None:
    """The phase then also waits for `count` bytes to land. They may have come already."""
    run("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2;", ",r,r", (barrier, count))


@gluon.jit
def descriptor(kernel: gl.constexpr, i: gl.constexpr) -> gl.tensor:
    """The address of a TMA descriptor among the first parameters of the kernel with that name."""
    return gl.inline_asm_elementwise(_address_of(kernel, i), "=l", [], gl.int64, True, 1)


@gluon.constexpr_function
def _address_of(kernel: str, i: int) -> str:
    """Triton follows each descriptor of a matrix with its two sizes and its two strides."""
    return f"mov.u64 $0, {kernel}_param_{5 * i}; cvta.param.u64 $0, $0;"


@gluon.jit
def prefetch_descriptor(descriptor: gl.tensor) -> None:
    run("prefetch.tensormap [$1];", ",l", (descriptor,))


# In TMA's coordinates, x runs along the contiguous dimension.


@gluon.jit
def load_for_all(
    block: gl.tensor, source: gl.tensor, x: gl.tensor, y: gl.tensor,
    barrier: gl.tensor, policy: gl.tensor, others: gl.tensor, ranks: gl.tensor,
) -> None:  # fmt: skip
    """One read of L2 fills `block`, and signals `barrier`, in each program of the mask `ranks`.

    It is a multicast only if there are `others`.
    """
    if others == 0:
        alone: gl.constexpr = _LOAD + ".L2::cache_hint [$1], [$2, {$3, $4}], [$5], $6;"
        run(alone, ",r,l,r,r,r,l", (block, source, x, y, barrier, policy))
    else:
        asm: gl.constexpr = (
            _LOAD + ".multicast::cluster.L2::cache_hint [$1], [$2, {$3, $4}], [$5], $7, $6;"
        )
        run(asm, ",r,l,r,r,r,l,h", (block, source, x, y, barrier, policy, ranks.to(gl.int16)))


@gluon.jit
def load_bytes(
    block: gl.tensor, address: gl.tensor, size: gl.tensor, barrier: gl.tensor, policy: gl.tensor
) -> None:
    """A bulk copy, which needs no descriptor."""
    asm: gl.constexpr = (
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [$1], [$2], $3, [$4], $5;"
    )
    run(asm, ",r,l,r,r,l", (block, address, size, barrier, policy))


@gluon.jit
def prefetch_bytes(address: gl.tensor, size: gl.tensor) -> None:
    run("cp.async.bulk.prefetch.L2.global [$1], $2;", ",l,r", (address, size))


@gluon.jit
def prefetch(source: gl.tensor, x: gl.tensor, y: gl.tensor) -> None:
    """Into L2."""
    run("cp.async.bulk.prefetch.tensor.2d.L2.global [$1, {$2, $3}];", ",l,r,r", (source, x, y))


@gluon.jit
def store(target: gl.tensor, x: gl.tensor, y: gl.tensor, block: gl.tensor) -> None:
    asm: gl.constexpr = (
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [$1, {$2, $3}], [$4];"
    )
    run(asm + "cp.async.bulk.commit_group;", ",l,r,r,r", (target, x, y, block))


@gluon.jit
def wait_for_stores() -> None:
    """Until TMA has read the buffers of this thread's stores."""
    run("cp.async.bulk.wait_group.read 0;", "", ())


@gluon.constexpr_function
def repeated(outputs: str, inputs: str) -> str:
    """Constraints from a short form, in which `4r 2f` stands for `r,r,r,r,f,f`."""
    runs = [("=&", x) for x in outputs.split()] + [("", x) for x in inputs.split()]
    return ",".join([sign + x[-1] for sign, x in runs for _ in range(int(x[:-1]))])
