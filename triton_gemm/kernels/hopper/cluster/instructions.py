"""The PTX that both main loops are made of. Its registers are declared in `mainloop.py`."""

from triton_gemm.kernels.hopper.cluster import geometry, ptx
from triton_gemm.kernels.hopper.cluster.traits import ClusterTraits

DEPTH_BYTES = 32  # of one wgmma
BOX_BYTES = geometry.BOX * geometry.ROW_BYTES  # also those of 64 K-major rows
# The high word of a wgmma descriptor: the stride between groups of 8 rows, and a 128-byte swizzle.
_DESCRIPTOR_HIGH = 8 * geometry.ROW_BYTES // 16 | 1 << 30

Inputs = dict[str, str]  # the assembly's operands, by their names in `mainloop.py`


def wait_until_full(inputs: Inputs) -> str:
    return f"mad.lo.u32 barrier, stage, 8, {inputs['full']};{ptx.waiting('barrier', 'phase')}\n"


def next_step(inputs: Inputs) -> str:
    """It sets `goes_on` if there is one."""
    return f"""
    add.u32 stage, stage, 1;
    setp.eq.u32 p, stage, {inputs["stages"]};
    selp.u32 stage, 0, stage, p;
    @p xor.b32 phase, phase, 1;
    add.u32 step, step, 1;
    setp.ne.u32 is_later, step, 0;
    setp.ne.u32 goes_on, step, {inputs["steps"]};
    """


def as_a_group(wgmmas: str) -> str:
    return f"wgmma.fence.sync.aligned;\n{wgmmas}wgmma.commit_group.sync.aligned;\n"


def wgmma(width: int, block: int, a: str, is_first: bool, traits: ClusterTraits) -> str:
    """One of a step's. `a` is a descriptor or a fragment in registers, and `b` a descriptor."""
    depth = traits.block_k * DEPTH_BYTES // traits.row_bytes
    is_first = is_first and not traits.starts_from_addend
    accumulates = "1" if not is_first else "0" if traits.scaling.promotes else "is_later"
    # Only 16-bit operands can be transposed, and only in shared memory.
    transposes = f", {traits.a_in_boxes:d}" * (not traits.packing) + f", {traits.b_in_boxes:d}"
    return (
        f"wgmma.mma_async.sync.aligned.m64n{width}k{depth}.f32.{traits.operand_types}"
        f" {{{', '.join(_targets(width, block, traits))}}}, {a}, b, {accumulates}, 1, 1"
        f"{transposes * (depth == 16)};\n"
    )


def descriptor(name: str, offset: int, k_bytes: int, in_boxes: bool) -> str:
    """The low word has the address, and above it the stride from one box to the next."""
    if in_boxes:  # each element of K is a row
        low = (offset + k_bytes // 2 * geometry.ROW_BYTES) // 16 | BOX_BYTES // 16 << 16
    else:
        low = (offset + k_bytes) // 16
    return f"add.u32 low, {name}_low, {low}; mov.b64 {name}, {{low, {_DESCRIPTOR_HIGH}}};\n"


def _targets(width: int, block: int, traits: ClusterTraits) -> list[str]:
    """The registers that a wgmma writes."""
    if traits.scaling.promotes:
        return [f"partial{i}" for i in range(width // 2)]
    return [f"${block * traits.across * traits.per_thread + i}" for i in range(width // 2)]
