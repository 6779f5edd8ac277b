"""Several handlers share one hook into torch. `test_record` tests what each of them sees."""

from contextlib import ExitStack

import torch

from triton_gemm.ops import intercept


def test_handlers_nest_and_end_in_any_order(monkeypatch):
    monkeypatch.setattr(intercept, "_callers", set())
    seen, x = [], torch.ones(2, 2)

    def watch(product, proceed):
        seen.append((product.name, product.bare().tensors[0].shape))
        return proceed()

    def double(product, proceed):
        return 2 * proceed()

    with ExitStack() as first, intercept.handling(double), intercept.handling(double):
        first.enter_context(intercept.handling(watch))
        assert (x @ x).unique().tolist() == [4]
        first.close()
        assert (x @ x).unique().tolist() == [4]
    assert (x @ x).unique().tolist() == [2]
    assert seen == [("mm", (2, 2))]
    assert not intercept._libraries
