"""A call never gets the plan of one that differs from it: a warm cache acts as an empty one."""

import dataclasses
import itertools
import pickle
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import triton_gemm as tg
from tests.support import DEVICE, H100, SMALL_CONFIG
from triton_gemm import runtime
from triton_gemm.core.call import FIRST_SETTING, Call
from triton_gemm.dispatch import plans
from triton_gemm.epilogues import builtin
from triton_gemm.epilogues.description import Epilogue
from triton_gemm.report.contenders import torch_precision
from triton_gemm.workloads.case import Case


class Subclass(torch.Tensor):
    pass


SIDE = 64
MATRIX, ROW = (SIDE, SIDE), (SIDE,)
# Each function's arguments, in order. Square matrices have the most to be mistaken for.
SIGNATURES = [
    (tg.matmul, [MATRIX, MATRIX], {}),
    (tg.matmul, [MATRIX, MATRIX], {"out": MATRIX}),
    (tg.linear, [MATRIX, MATRIX], {}),
    (tg.linear, [MATRIX, MATRIX, ROW], {}),
    (tg.linear, [MATRIX, MATRIX], {"residual": MATRIX}),
    (tg.linear, [MATRIX, MATRIX, ROW], {"residual": MATRIX}),
    (tg.gated_linear, [MATRIX] * 3, {}),
    (tg.gated_linear, [MATRIX] * 3 + [ROW, ROW], {}),
    (tg.addmm, [MATRIX] * 3, {}),
]
CHANGED_TENSORS = {
    "fewer rows": lambda x: x[:1],
    "transposed": lambda x: x.t(),
    "padded": lambda x: x.new_zeros(*x.shape, 2)[..., 0],
    "broadcast": lambda x: x[:1].expand(x.shape),
    "unaligned": lambda x: x.new_zeros(x.numel() + 1)[1:].view(x.shape),
    "float16": lambda x: x.half(),
    "float32": lambda x: x.float(),
    "meta": lambda x: x.to("meta"),
    "negated": lambda x: x._neg_view(),
    "sparse": lambda x: x.to_sparse(),
    "nested": lambda x: torch.nested.nested_tensor(list(x)),
    "subclass": lambda x: x.as_subclass(Subclass),
    "trained": lambda x: x.detach().requires_grad_(),
}
OPTIONS = [
    {},
    {"activation": "relu"},
    *({"alpha": x, "beta": y} for x in (0, 1, 2, 1 + 0j) for y in (0, 1, 2)),
    {"out_dtype": torch.float32},
    {"precision": "tf32"},
    {"config": SMALL_CONFIG},
    {"mode": tg.batch_invariant},
    {"mode": torch.no_grad},
    {"mode": partial(torch.autocast, DEVICE, torch.float16)},
    {"mode": partial(torch_precision, Case.parse_shape("64x64x64", dtype="tf32"))},
    {"mode": partial(FlopCounterMode, display=False)},  # through the operator, as training goes
]


def call(op, shapes, named, dtype, *, mode=nullcontext, changed=(None, None), **options):
    """`changed` is a tensor's position or name, and what is done to it."""
    tensors = dict(enumerate(shapes)) | named
    tensors = {at: torch.zeros(shape, dtype=dtype, device=DEVICE) for at, shape in tensors.items()}
    if (at := changed[0]) is not None:
        tensors[at] = CHANGED_TENSORS[changed[1]](tensors[at])
    args = [tensors.pop(at) for at in range(len(shapes))]
    with mode():
        return op(*args, **tensors, **options)


def calls(dtype):
    """Each signature with one thing changed, and with an activation if it takes one."""
    for op, shapes, named in SIGNATURES:
        places = [*range(len(shapes)), *named]
        changes = [*OPTIONS, *({"changed": x} for x in itertools.product(places, CHANGED_TENSORS))]
        activations = [{}, {"activation": "gelu"}] if op in (tg.linear, tg.gated_linear) else [{}]
        for change, activation in itertools.product(changes, activations):
            yield partial(call, op, shapes, named, dtype, **activation | change)


@pytest.mark.filterwarnings("ignore:out had shape", "ignore:.*nested tensors", "ignore:config")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_warm_call_does_what_a_cold_one_would(monkeypatch, dtype):
    ran = []
    monkeypatch.setattr(runtime, "device_for", lambda where: H100)
    monkeypatch.setattr(runtime, "prepare", lambda launches, **_: lambda *_: ran.append(launches))

    def outcome(call, *, cold):
        ran.clear()
        if cold:
            plans.drop()
        try:
            result = call()
        except (RuntimeError, TypeError, ValueError) as refusal:
            return repr(refusal)
        return list(ran), type(result), result.is_nested or result.shape, result.dtype

    expected = {call: outcome(call, cold=True) for call in calls(dtype)}
    assert sum(not isinstance(x, str) and bool(x[0]) for x in expected.values()) > 250
    for call in [*expected] * 3:  # plans are made, then their guards, and then both are used
        assert outcome(call, cold=False) == expected[call], call


def key_of(call):
    return plans.key_of(call), [*map(plans.layout_of, call.all_tensors)]


def test_every_field_of_a_call_is_in_its_key():
    x = torch.zeros(4, 4)
    call = Call.fused(x, x, x, alpha=2)
    data = {"tensors": (x, x, x[0]), "out": x, "scalars": (0, 1)}
    assert tuple(data) == Call._fields[:FIRST_SETTING]
    for field in Call._fields:
        assert key_of(call._replace(**{field: data.get(field, object())})) != key_of(call), field
    y = x + 1
    assert key_of(Call.fused(y, y, x, alpha=3)) == key_of(call)
    assert key_of(Call.fused(y, x, x, alpha=3)) != key_of(call)  # a and b no longer start together


def test_every_field_of_an_epilogue_is_in_a_calls_key():
    call = Call((torch.zeros(4, 4),) * 2)
    for field in dataclasses.fields(Epilogue):
        other = getattr(builtin.GATED, field.name) or ("relu" if "name" in field.name else ("x",))
        changed = call._replace(epilogue=builtin.PLAIN.but(**{field.name: other}))
        assert key_of(changed) != key_of(call), field.name


def test_equal_epilogues_are_one_object_in_any_process():
    epilogue = builtin.saving(builtin.GATED.but(activation_name="silu"))
    assert pickle.loads(pickle.dumps(epilogue)) is epilogue
    assert epilogue.but(outputs=(), activation_name=None) is builtin.GATED
