"""The plan cache, and how calls use the store."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import triton_gemm as tg
from tests.support import SMALL_CONFIG, assert_exact, integers, record_for, save_record
from triton_gemm import kernels, runtime
from triton_gemm.dispatch import plans
from triton_gemm.runtime.compiler import OutOfResources
from triton_gemm.tuning.store import user_store

OTHER_CONFIG = "pointer-64x64x64-warps4-stages3-group8"


@pytest.fixture
def planned(monkeypatch):
    """The config of each plan that is made."""
    configs, launches = [], kernels.launches

    def spy(problem, device, config):
        configs.append(str(config))
        return launches(problem, device, config)

    monkeypatch.setattr(kernels, "launches", spy)
    return configs


def test_a_warm_call_plans_nothing(planned):
    for seed in range(3):
        a, b = integers(20, 24, seed=seed), integers(24, 16)
        assert_exact(tg.mm(a, b), a, b)
    assert planned == [str(tg.explain(tg.mm, a, b).config)]


def test_the_cache_is_bounded_and_holds_no_tensors(monkeypatch):
    monkeypatch.setattr(plans, "MAX_KEYS", 4)
    b, seen = integers(8, 8), []
    for m in range(1, 10):
        a = integers(m, 8)
        seen += [weakref.ref(a), weakref.ref(tg.mm(a, b))]
    del a
    gc.collect()
    assert len(list(plans.held())) == 4
    assert [tensor() for tensor in seen] == [None] * len(seen)


def test_a_new_record_replaces_only_the_plans_that_it_affects(planned):
    a, b, other = integers(20, 24), integers(24, 16), integers(24, 8)
    tg.mm(a, b), tg.mm(a, other)
    planned.clear()
    save_record(a, b, OTHER_CONFIG)
    assert tg.explain(tg.mm, a, b).source == "store"
    assert_exact(tg.mm(a, b), a, b)
    tg.mm(a, other)
    assert planned == [OTHER_CONFIG]


def test_deterministic_algorithms_do_not_inherit_a_records_plan(planned, request):
    a, b = integers(40, 512).float(), integers(512, 40).float()
    untuned = str(tg.explain(tg.mm, a, b).config)
    save_record(a, b, SMALL_CONFIG)
    tg.mm(a, b)
    request.getfixturevalue("deterministic")
    tg.mm(a, b)
    assert planned == [SMALL_CONFIG, untuned]


def test_a_record_of_an_older_triton_is_still_used(planned):
    a, b = integers(20, 24), integers(24, 16)
    user_store().save(replace(record_for(a, b, OTHER_CONFIG), triton="3.1.0"))
    assert_exact(tg.mm(a, b), a, b)
    assert planned == [OTHER_CONFIG]


@pytest.mark.parametrize(
    "config", ["pointer-256x256x256-warps8-stages9-group8", "retired-64x64x64-warps4-stages3"]
)
def test_a_record_that_cannot_run_is_passed_over(config):
    a, b = integers(20, 24), integers(24, 16)
    save_record(a, b, config)
    assert_exact(tg.mm(a, b), a, b)
    assert tg.explain(tg.mm, a, b).source == "model"


def test_a_kernel_that_does_not_load_gives_way_and_warns_if_it_was_asked_for(monkeypatch, planned):
    prepare = runtime.prepare

    def prepare_or_overflow(launches, device, where, names):
        if planned[-1] == OTHER_CONFIG:
            raise OutOfResources(300_000, 200_000, "shared memory")
        return prepare(launches, device, where, names)

    monkeypatch.setattr(runtime, "prepare", prepare_or_overflow)
    a, b = integers(20, 24), integers(24, 16)
    save_record(a, b, OTHER_CONFIG)
    assert_exact(tg.mm(a, b), a, b)
    assert planned[0] == OTHER_CONFIG != planned[-1]
    with pytest.warns(UserWarning, match=f"{OTHER_CONFIG}.*300000.*another is used"):
        assert_exact(tg.mm(a, b, config=OTHER_CONFIG), a, b)


@pytest.mark.parametrize("content", [b'{"version": 1, "gp', b"\xff\xfe\x00junk", b"[1]\n"])
def test_a_damaged_store_costs_one_warning(store_path, content):
    store_path.write_bytes(content)
    a, b = integers(20, 24), integers(24, 16)
    with pytest.warns(UserWarning, match="line 1 of") as caught:
        results = tg.mm(a, b), tg.mm(a[:5], b)
    assert len(caught) == 1
    assert_exact(results[0], a, b)


def test_eight_threads_on_a_cold_cache():
    def multiply(seed):
        a, b = integers(16 + 8 * (seed % 3), 24, seed=seed), integers(24, 16)
        assert_exact(tg.mm(a, b, config=SMALL_CONFIG if seed % 2 else None), a, b)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(multiply, range(24)))
