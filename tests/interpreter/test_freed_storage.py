"""FSDP frees a storage and keeps its tensors. Reading one would end the CUDA context."""

import pytest
import torch

import triton_gemm as tg
from tests.quantised import Scaled, offsets_of
from tests.support import DEVICE, assert_exact, integers


def matrices(count, *batch):
    return [integers(*batch, 16, 16, seed=seed) for seed in range(count)]


def scaled():
    call = Scaled("row", 16, 16, 16)
    return [x.clone() for x in (call.a, call.b, *call.scales)] + [integers(16)]


CALLS = {
    "linear": (tg.linear, lambda: [*matrices(2), integers(16)]),
    "residual": (lambda x, w, r: tg.linear(x, w, residual=r), lambda: matrices(3)),
    "gated": (tg.gated_linear, lambda: [*matrices(3), integers(16), integers(16)]),
    "out": (lambda c, a, b, out: tg.baddbmm(c, a, b, out=out), lambda: matrices(4, 2)),
    "views": (tg.mm, lambda: [integers(48, 16)[32:], integers(32, 16)[16:].T]),
    "scaled": (lambda *args: tg.scaled_mm(*args[:4], bias=args[4]), scaled),
    "grouped": (tg.grouped_mm, lambda: [*matrices(1), *matrices(1, 2), offsets_of([8, 8])]),
}


@pytest.mark.parametrize("share", [0, 0.75], ids=["freed", "shrunk"])
@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_each_tensor_of_each_product(name, warm, share):
    function, arguments = CALLS[name]
    for _ in range(2 * warm):  # the second makes a shortcut
        function(*arguments())
    for place in range(len(arguments())):
        tensors = arguments()
        storage = tensors[place].untyped_storage()
        storage.resize_(int(share * storage.nbytes()))
        with pytest.raises(RuntimeError, match="storage"):
            function(*tensors)
    a, b = matrices(2)
    assert_exact(tg.mm(a, b), a, b)


def test_a_weight_that_is_freed_between_forward_and_backward():
    layer, x = tg.nn.Linear(16, 16, device=DEVICE), torch.ones(4, 16, device=DEVICE)
    y = layer(x.requires_grad_())
    layer.weight.untyped_storage().resize_(0)
    for step in (y.sum().backward, lambda: layer(x)):
        with pytest.raises(RuntimeError, match="storage"):
            step()


def test_torchs_zeros_that_have_no_memory():
    zeros = torch._efficientzerotensor((16, 16), dtype=torch.half, device=DEVICE)
    for _ in range(3):
        assert not tg.mm(*matrices(1), zeros).any()
