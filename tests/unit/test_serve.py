"""What `bench.serve` counts as a leak, and that it has the variety to show one."""

from bench import serve
from triton_gemm.dispatch import plans


def test_memory_may_grow_early_but_not_late():
    early, late = [100, 150, 180, *[200] * 6], [100 + lap for lap in range(9)]
    assert serve.Log(memory={"early": early, "late": late}).growing() == ["late"]


def test_there_are_more_products_than_the_plan_cache_holds():
    served = set(serve.cases(serve.ROWS))
    assert len(served) > plans.MAX_KEYS
    assert len({case.dtype for case in served}) >= 6


def test_the_warm_up_has_each_layer_with_its_most_rows():
    assert set(serve.largest(serve.cases([3, 200, 50]))) == set(serve.cases([200]))
