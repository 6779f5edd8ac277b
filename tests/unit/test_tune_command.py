"""What `tune` measures, in which order, for how long and on which rank. The search is scripted."""

import re
import sys
import time
from dataclasses import replace
from datetime import datetime
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from tests.support import H100, run_python
from triton_gemm import runtime
from triton_gemm.cli import tune
from triton_gemm.cli.tune import Limits, tune_all
from triton_gemm.core.device import PRESETS
from triton_gemm.tuning import selection
from triton_gemm.tuning.search import Outcome, Step, TuningError, candidates
from triton_gemm.tuning.store import Record, Records, Store
from triton_gemm.workloads.agenda import LENGTHS
from triton_gemm.workloads.case import Case
from triton_gemm.workloads.ranks import Rank
from triton_gemm.workloads.shapes import VERSION_LINE

FAILING_N = 13


class ScriptedSweep:
    """A search of two steps."""

    def __init__(self, device=H100, where=None, *, step=lambda: None):
        self.step = step

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass

    def tune(self, lowered, announce):
        if lowered.n == FAILING_N:
            raise TuningError("no config works")
        for stage in ("checking", "timing"):
            announce(Step(stage, 0, 1))
            self.step()
        return Outcome(Record.measured(lowered, H100, candidates(lowered, H100)[0], 1.0), 1, {})


def case(shape, count=None, **fields):
    return replace(Case.parse_shape(shape, **fields), count=count)


def planned(*cases, device=H100, rank=None):
    number, world_size, _ = rank = rank or Rank()
    rows = tune.agenda_for(rank, cases, device, LENGTHS).rows
    return [row.case.m for row in rows[number::world_size]]


def saved_ms(store_path):
    return [record.m for record in Records.read(store_path).all]


def test_the_costliest_come_first_by_count_and_predicted_time():
    once, often = case("4096x4096x4096", 1), case("16x4096x4096", 100)
    assert planned(case("16x4096x4096"), case("4096x4096x4096")) == [4096, 16]
    assert planned(once, often) == [16, 4096]  # it has fewer flops, but waits for memory
    assert planned(once, replace(often, count=2)) == [4096, 16]
    assert planned(once, *[replace(often, count=2, suite=str(i)) for i in range(50)]) == [16, 4096]


def test_a_recording_is_tuned_at_a_few_lengths_and_says_what_that_covers(
    cli, two_gpus, tmp_path, store_path
):
    ms = range(8, 2049, 8)
    rows = "".join(f"{m},4096,4096,1\n" for m in ms)
    (tmp_path / "shapes.csv").write_text(f"{VERSION_LINE}\nm,n,k,count\n{rows}")
    printed = cli("tune", "--shapes", tmp_path / "shapes.csv")
    assert "5 tuned, 0 already tuned, 0 skipped, 0 failed, 251 at other lengths" in printed
    records, problems = Records.read(store_path), (case(f"{m}x4096x4096").problem() for m in ms)
    served = sum(next(selection.choices(x, H100, records)).source == "store" for x in problems)
    assert 5 < served < 248
    assert f"The store serves {served} of 256 shapes" in printed
    assert "3 tuned, 5 already" in cli("tune", "--shapes", tmp_path / "shapes.csv", "--lengths=8")


def test_the_shapes_to_come_are_compiled_during_a_search(store_path, monkeypatch):
    ordered, known = {}, []

    def compile_ahead(problems, device, *, to_tune):
        ordered.update(dict.fromkeys((x.m for x in problems), to_tune))

    monkeypatch.setattr(tune.background, "compile_ahead", compile_ahead)
    cases, store = [case(f"{m}x4096x4096") for m in (256, 4096, 1024)], Store(store_path)
    store.save(ScriptedSweep().tune(cases[2].problem(), print).record)
    sweep = ScriptedSweep(step=lambda: known.append(list(ordered.items())))
    tune_all(cases, H100, sweep, store, force=False)
    assert known[0] == [(4096, True), (256, True)]


def test_ranks_divide_the_work_even_on_different_gpus():
    cases = [case(f"{2**i}x512x512", dtype=("fp64", "bf16")[i % 2]) for i in range(4, 13)]
    shares = [
        planned(*cases, device=PRESETS[gpu], rank=Rank(number, 3, number))
        for number, gpu in enumerate(("h100", "rtx4090", "a100"))
    ]
    assert sorted(m for share in shares for m in share) == [x.m for x in cases]
    assert list(map(len, shares)) == [3, 3, 3]


@pytest.mark.parametrize(
    ("budget_s", "tuned"), [(0, [4096]), (2.5, [4096]), (4, [4096, 1024]), (9, [4096, 1024, 256])]
)
def test_the_budget_stops_any_search_but_the_first(store_path, monkeypatch, budget_s, tuned):
    seconds = []
    monkeypatch.setattr(tune.time, "monotonic", lambda: len(seconds))
    sweep = ScriptedSweep(step=lambda: seconds.append(1))
    cases = [case(f"{m}x4096x4096") for m in (256, 4096, 1024)]
    assert (
        tune_all(cases, H100, sweep, Store(store_path), force=False, limits=Limits(budget_s)) == 0
    )
    assert saved_ms(store_path) == tuned
    assert len(seconds) <= max(2, budget_s + 1)


@pytest.mark.parametrize(("changes", "records"), [({}, 1), ({"release": ""}, 2)])
def test_a_record_from_before_torch_was_timed_is_measured_again(store_path, changes, records):
    shape, store = case("256x4096x4096"), Store(store_path)
    store.save(replace(ScriptedSweep().tune(shape.problem(), print).record, **changes))
    assert tune_all([shape], H100, ScriptedSweep(), store, force=False, limits=Limits()) == 0
    assert len(saved_ms(store_path)) == records


@pytest.mark.parametrize("command", ["tune", "bench"])
@pytest.mark.parametrize(
    "limit", ["budget=0", "budget=nan", "budget=10m", "lengths=0", "lengths=1.5"]
)
def test_a_bad_limit_is_refused(cli, capsys, command, limit):
    with pytest.raises(SystemExit):
        cli(command, "1x1x1", f"--{limit}")
    assert re.search(f"above 0.*, but got '{limit.partition('=')[2]}'", capsys.readouterr().err)


@pytest.fixture
def two_gpus(monkeypatch, tmp_path):
    """Stands in for the driver. Its value lists the GPUs that were made current."""
    current = [0]
    card = SimpleNamespace(uuid="scripted", total_memory=80 * 2**30)
    monkeypatch.setattr(runtime, "INTERPRETING", False)
    monkeypatch.setattr(tune, "current_gpu", lambda: H100)
    monkeypatch.setattr(tune, "Sweep", ScriptedSweep)
    monkeypatch.setattr(tune.tempfile, "tempdir", str(tmp_path))
    for name, function in {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "set_device": current.append,
        "current_device": lambda: current[-1],
        "get_device_properties": lambda where: card,
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    return current


def test_a_shape_too_large_is_skipped_and_a_failure_stops_nothing(cli, two_gpus, store_path):
    huge = f"{2**40}x{2**40}x8"
    printed = cli("tune", huge, "64x64x64", "--budget=60")
    assert "skipped: it does not fit the GPU" in printed
    assert "1 tuned, 0 already tuned, 1 skipped, 0 failed" in printed
    cli("tune", huge, status=1)
    cli("tune", f"8192x{FAILING_N}x8192", "32x64x64", status=1)
    assert saved_ms(store_path) == [64, 32]


def test_only_a_local_rank_picks_a_gpu_and_a_share(cli, two_gpus, store_path, monkeypatch):
    shapes = [f"{2**i}x64x64" for i in range(4, 10)]
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_RANK", "3")
    cli("tune", *shapes)
    assert (two_gpus[-1], saved_ms(store_path)) == (1, [64])
    monkeypatch.delenv("LOCAL_RANK")
    assert "5 tuned, 1 already tuned" in cli("tune", *shapes)


def one_rank(folder):
    """Rank 0 gets one shape that fails at once and one that works; rank 1 gets two that work."""
    sweep = ScriptedSweep(step=lambda: time.sleep(0.4))
    cases = [case(f"8192x{FAILING_N}x8192"), *(case(f"{m}x64x64") for m in (128, 64, 32))]
    limits = Limits(gpu_lock=folder / "gpu.lock", rank=Rank.current())
    (folder / f"ready{limits.rank.number}").touch()
    while len(list(folder.glob("ready*"))) < 2:
        time.sleep(0.01)
    return tune_all(cases, H100, sweep, Store(folder / "store.jsonl"), force=False, limits=limits)


def test_under_torchrun_ranks_take_turns_on_a_gpu_and_a_failure_waits_for_the_rest(tmp_path):
    program = (
        "import pathlib, sys; from tests.unit.test_tune_command import one_rank;"
        f"sys.exit(one_rank(pathlib.Path({str(tmp_path)!r})))"
    )
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = run_python(
        *launcher, "--nproc-per-node=2", "--no-python", sys.executable, "-c", program, check=False
    )
    assert done.returncode == 1
    assert "all ranks: 3 tuned, 0 already tuned, 0 skipped, 1 failed" in done.stdout, done.stderr
    assert sorted(saved_ms(tmp_path / "store.jsonl")) == [32, 64, 128]
    assert "waiting for another tuner" in done.stderr
    # A search takes 0.8 s, so two that overlapped would have ended closer together.
    ends = sorted(
        datetime.fromisoformat(r.date) for r in Records.read(tmp_path / "store.jsonl").all
    )
    assert all((later - earlier).total_seconds() > 0.79 for earlier, later in pairwise(ends))
