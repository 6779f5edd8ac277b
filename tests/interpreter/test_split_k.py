"""Cutting K among programs, and what happens when there is no room for scratch."""

import pytest
import torch

import triton_gemm as tg
from tests.support import (
    DEVICE,
    among_nans,
    assert_exact,
    assert_only_wrote,
    assert_right,
    config_of,
    configs_of,
    integers,
    launches_of,
    nans,
    normal,
    stream_k_of,
)
from triton_gemm import runtime

each_cutting_family = pytest.mark.parametrize("family", ["pointer split", "gluon stream"])


def cutting_config(family, a, b, **options):
    config = config_of(family, a, b, **options)
    assert stream_k_of(launches_of(config, a, b, **options)[-1]).splits > 1
    return config


@pytest.fixture
def leftovers(monkeypatch):
    """Scratch comes filled with the byte or word that this list holds, or not at all for None."""
    byte, allocator = [0], runtime.allocator

    def dirty_allocator(spec, where):
        allocate = allocator(spec, where)

        def scratch():
            if byte[0] is None:
                raise torch.OutOfMemoryError("no room")
            memory = allocate()
            (memory if byte[0] < 256 else memory.view(torch.int64)).fill_(byte[0])
            return memory

        return scratch if spec.dtype == torch.uint8 else allocate

    monkeypatch.setattr(runtime, "allocator", dirty_allocator)
    return byte


@each_cutting_family
@pytest.mark.parametrize("batch", [(), (2,)], ids=["matrix", "batch"])
def test_whatever_scratch_held_before(family, batch, leftovers):
    a, b = among_nans(integers(*batch, 9, 2100)), among_nans(integers(*batch, 2100, 13), "t")
    config = cutting_config(family, a, b)
    for leftovers[0] in (0, 1, 0x7F, 0xFF, 0x7FFA_FFB5_7FCD_F001):  # the last looks like a counter
        out = among_nans(nans(*batch, 9, 13))
        assert_exact(tg.matmul(a, b, out=out, config=config), a, b)
        assert_only_wrote(out)


@each_cutting_family
def test_the_next_call_may_have_the_same_scratch(family, monkeypatch):
    a, b = integers(8, 2048), integers(2048, 16)
    config = cutting_config(family, a, b)
    memory = torch.empty(2**22, dtype=torch.uint8, device=DEVICE)
    allocator = runtime.allocator
    monkeypatch.setattr(
        runtime,
        "allocator",
        lambda spec, where: (
            (lambda: memory) if spec.dtype == torch.uint8 else allocator(spec, where)
        ),
    )
    for seed in range(3):
        a = integers(8, 2048, seed=seed)
        assert_exact(tg.mm(a, b, config=config), a, b)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_wide_dtypes_keep_their_precision(dtype):
    a, b = normal(5, 1500, dtype=dtype), normal(1500, 7, dtype=dtype)
    assert_right(tg.mm(a, b, config=cutting_config("pointer split", a, b)), a, b)


def test_whole_tiles_heads_and_tails_together():
    b = integers(1536, 16)
    config = min(configs_of("pointer split", integers(16, 1536), b), key=lambda c: c.block_n)
    for tiles in range(1, 2000):
        a = torch.empty(tiles * config.block_m, 1536, dtype=b.dtype, device=DEVICE)
        stream_k = stream_k_of(launches_of(config, a, b)[0])
        if 0 < stream_k.whole_tiles < stream_k.first_tail < stream_k.units:
            a = integers(*a.shape)
            assert_exact(tg.mm(a, b, out=nans(len(a), 16), config=config), a, b)
            return
    pytest.fail("no size has all three")


@pytest.mark.parametrize("family", ["pointer split", "gluon stream", "pointer repack"])
def test_with_no_room_for_scratch_another_route_runs(family, leftovers):
    k = 2049 if "repack" in family else 2048
    a, b = integers(8, k), integers(k, 16)
    config = config_of(family, a, b)
    assert launches_of(config, a, b)[0].scratch_bytes
    leftovers[0] = None
    with pytest.warns(UserWarning, match="no room for its scratch"):
        assert_exact(tg.mm(a, b, config=config), a, b)


def test_but_not_if_the_bits_must_be_the_same(leftovers, deterministic):
    a, b, out = integers(8, 2048), integers(2048, 16), nans(8, 16)
    leftovers[0] = None
    with pytest.raises(torch.OutOfMemoryError):
        tg.mm(a, b, out=out, config=cutting_config("pointer split", a, b))
    assert out.isnan().all()
