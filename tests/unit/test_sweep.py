"""The sweep's supervision and resuming, with a scripted search in the child process."""

import os
import signal
import time
from dataclasses import replace

import pytest
import torch

from tests.support import H100, problem
from triton_gemm.cli.tune import tune_all
from triton_gemm.tuning.search import Outcome, Step, TuningError, candidates
from triton_gemm.tuning.store import Record, Store
from triton_gemm.tuning.sweep import Sweep
from triton_gemm.workloads.case import Case

TROUBLED_M, COMPILER_CRASH_M, TOO_LARGE_M = 13, 14, 15


def binaries(lowered):
    return list({config.binary: config for config in candidates(lowered, H100)}.values())


def scripted_search(lowered, device, where, *, skip, parallel, announce):
    """For a troubled M, the three best configs hang, crash and fault."""
    ranked = binaries(lowered)
    if lowered.m == TOO_LARGE_M:
        raise torch.OutOfMemoryError
    if lowered.m == COMPILER_CRASH_M and parallel:
        os.kill(os.getpid(), signal.SIGKILL)
    for place, config in enumerate(ranked):
        if config in skip:
            continue
        announce(Step("checking", place, len(ranked), config))
        if lowered.m == TROUBLED_M and place == 0:
            time.sleep(1000)
        elif lowered.m == TROUBLED_M and place == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        elif lowered.m == TROUBLED_M and place == 2:
            raise RuntimeError("CUDA error: an illegal memory access\nmore advice")
        return Outcome(Record.measured(lowered, device, config, 1.0), 1, {})
    raise AssertionError


@pytest.fixture(scope="module")
def sweep():
    with Sweep(H100, torch.device("cpu"), searcher=scripted_search, patience_s=5) as running:
        yield running


def cases(*ms):
    return [Case.parse_shape(f"{m}x64x64") for m in ms]


def test_configs_that_hang_crash_or_fault_are_left_out(sweep):
    lowered = problem(f"{TROUBLED_M}x64x64")
    ranked = binaries(lowered)
    outcome = sweep.tune(lowered, lambda step: None)
    assert outcome.record.config == ranked[3]
    assert outcome.rejected == {
        ranked[0]: "hung for 5 s",
        ranked[1]: "crashed its process",
        ranked[2]: "faulted (CUDA error: an illegal memory access)",
    }


def test_the_child_leaves_ctrl_c_to_its_parent():
    with Sweep(H100, torch.device("cpu"), searcher=scripted_search) as fresh:
        fresh.tune(problem("32x64x64"), lambda step: None)
        child, _ = fresh._worker
        os.kill(child.pid, signal.SIGINT)
        fresh.tune(problem("32x64x64"), lambda step: None)
        assert fresh._worker[0] is child


def test_a_crash_among_parallel_compiles_is_retried_one_by_one(sweep):
    assert sweep.tune(problem(f"{COMPILER_CRASH_M}x64x64"), lambda step: None).timed == 1


def test_a_shape_that_does_not_fit_is_skipped(sweep, store_path, capsys):
    with pytest.raises(TuningError, match="does not fit"):
        sweep.tune(problem(f"{TOO_LARGE_M}x64x64"), lambda step: None)
    store = Store(store_path)
    assert tune_all(cases(TOO_LARGE_M, 32), H100, sweep, store, force=False) == 0
    assert [record.m for record in store.records().all] == [32]
    assert "1 tuned, 0 already tuned, 1 skipped, 0 failed" in capsys.readouterr().out


def test_a_rerun_resumes_and_remeasures_only_old_records(sweep, store_path, capsys):
    class Interrupted:
        def tune(self, lowered, announce):
            if lowered.m == 64:
                raise KeyboardInterrupt
            return sweep.tune(lowered, announce)

    store, shapes = Store(store_path), cases(32, 64, 128)
    shapes = [replace(case, count=10**6 // case.m) for case in shapes]
    old = sweep.tune(shapes[2].problem(), lambda step: None).record
    store.save(replace(old, triton="3.1.0"))
    with pytest.raises(KeyboardInterrupt):
        tune_all(shapes, H100, Interrupted(), store, force=False)
    assert tune_all(shapes, H100, sweep, store, force=False) == 0
    assert "2 tuned, 1 already tuned" in capsys.readouterr().out
    assert [record.m for record in store.records().all] == [128, 32, 64, 128]
    tune_all(shapes, H100, sweep, store, force=True)
    assert "3 tuned, 0 already tuned" in capsys.readouterr().out


def test_a_store_that_cannot_be_written_is_refused_before_any_work(store_path):
    store_path.touch()
    with pytest.raises(ValueError, match="cannot write to the store"):
        tune_all(cases(32), H100, None, Store(store_path / "under-a-file"), force=False)
