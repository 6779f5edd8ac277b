"""A short spell of `bench.serve`."""

import triton_gemm as tg
from bench import serve
from triton_gemm.core.device import current_gpu


def test_four_threads_get_right_results_in_every_mode():
    log = serve.serve(serve.cases([3, 517]), seconds=4, device=current_gpu(), kinds=2)
    assert not log.faults
    assert all(log.checked)
    assert tg.summary().taken
    assert len(log.memory["host"]) == serve.LAPS


def test_a_result_that_was_never_written_is_a_fault(monkeypatch):
    monkeypatch.setattr(serve.Request, "submit", lambda request: request.call.out)
    log = serve.serve(serve.cases([3])[:1], seconds=1, device=current_gpu())
    assert len(log.faults) == sum(log.checked) > 0
