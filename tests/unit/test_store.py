import json
import multiprocessing
import os
import signal
import time
from dataclasses import replace

import pytest

from tests.support import H100, SAMPLES, problem
from triton_gemm.kernels.config import Config
from triton_gemm.tuning.store import Key, Record, Records, Store, user_store

CONFIG = Config.parse("pointer-64x64x64-warps4-stages3-group8")


def record(m=64, n=64, **changes):
    return replace(Record.measured(problem(f"{m}x{n}x64"), H100, CONFIG, 1.5), **changes)


@pytest.mark.parametrize(
    "fields", [{"op": "grouped", "batch": "4"}, {"op": "scaled+row", "dtype": "e4m3"}, {}], ids=str
)
def test_a_batch_invariant_problem_is_served_by_the_record_of_its_own_op(fields):
    lowered = problem("64x64x64", **fields)
    own = Record.measured(lowered, H100, CONFIG, 1.5)
    other = replace(own, key=own.key._replace(op="mm" if fields else "grouped"))
    assert Records([own, other]).serving(replace(lowered, split_length=64), H100) == [own]


def test_version_1_still_opens():
    records = Records.read(SAMPLES / "store-v1.jsonl")
    assert not records.complaints
    assert len(records.all) == 3
    (found,) = records.near(Key.of(problem("4096x6144x4096"), H100), 4096)
    assert str(found.config) == "tma-128x256x64-warps8-stages4-group16"
    assert (found.time_us, found.triton) == (301.25, "3.6.0")
    assert records.near(Key.of(problem("512x512x64", batch="256"), H100), 512)
    assert records.near(Key.of(problem("1000x1001x1003", dtype="tf32", layout="tn"), H100), 1000)


def test_version_1_with_torchs_time_still_opens():
    (found,) = Records.read(SAMPLES / "store-v1-with-torch.jsonl").all
    assert (found.time_us, found.torch_us, found.release) == (301.25, 310.5, "0.2.0")
    assert Record.from_line(found.to_line()) == found


def test_a_saved_record_is_one_readable_line(store_path):
    saved = record()
    user_store().save(saved)
    assert Store(store_path).records().all == (saved,)
    fields = json.loads(store_path.read_text())
    assert (fields["version"], fields["gpu"], fields["triton"]) == (1, H100.name, saved.triton)


def test_where_the_store_is(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_GEMM_STORE", str(tmp_path))
    assert user_store().path == tmp_path / "store.jsonl"
    monkeypatch.setenv("TRITON_GEMM_STORE", f"{tmp_path}/new/")
    assert user_store().path == tmp_path / "new" / "store.jsonl"
    monkeypatch.setenv("TRITON_GEMM_STORE", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert user_store().path == tmp_path / "triton_gemm" / "store.jsonl"


def test_merging_in_any_order_gives_the_same_winner():
    ranked = [
        record(date="2026-02-01"),
        record(date="2026-01-01"),
        record(date="2026-03-01", triton="3.1.0"),
        record(m=60, date="2026-04-01"),
    ]
    for lines in (ranked, ranked[::-1]):
        assert Records(lines).near(ranked[0].key, 64) == ranked
        assert set(Records(lines).current()) == {ranked[0], ranked[3]}


def test_lines_that_cannot_be_read_are_named_and_kept(store_path):
    good = json.loads(record().to_line())
    lines = [
        "\ufeff# tuned for the release",
        "<<<<<<< HEAD",
        json.dumps(good | {"a_later_field": 1}),
        json.dumps(good | {"version": 2}),
        json.dumps(good | {"m": "64"}),
        json.dumps(good | {"batch": [[1]]}),
        json.dumps(good | {"config": "fast"}),
        json.dumps(good)[:50],
    ]
    before = "\r\n".join(lines).encode()
    store_path.write_bytes(before)
    store = Store(store_path)
    store.save(record(m=128))
    assert store_path.read_bytes().startswith(before)
    assert [r.m for r in store.records().all] == [64, 128]
    causes = ["not JSON", "format version 2", "'m' is '64'", "'batch'", "'fast'", "not JSON"]
    for complaint, cause in zip(store.records().complaints, causes, strict=True):
        assert cause in complaint


def test_a_record_that_cannot_be_saved_still_serves(store_path):
    store_path.touch()
    store, unsaved = Store(store_path / "under-a-file"), record()
    with pytest.raises(OSError, match=r"store\.jsonl"):
        store.save(unsaved)
    assert store.records().all == (unsaved,)


def save_many(path, writer, count):
    for m in range(1, count + 1):
        Store(path).save(record(m=m, n=8 * writer))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_eight_writers_and_one_killed(store_path):
    fork = multiprocessing.get_context("fork")
    victim = fork.Process(target=save_many, args=(store_path, 8, 10**6))
    victim.start()
    while not Records.read(store_path).all:
        time.sleep(0.01)
    others = [fork.Process(target=save_many, args=(store_path, i, 100)) for i in range(1, 8)]
    for process in others:
        process.start()
    os.kill(victim.pid, signal.SIGKILL)
    for process in [*others, victim]:
        process.join()

    saved = Records.read(store_path)
    assert len(saved.complaints) <= 1
    by_writer = {n: [r.m for r in saved.all if r.key.n == 8 * n] for n in range(1, 9)}
    assert by_writer.pop(8)[0] == 1
    assert all(ms == list(range(1, 101)) for ms in by_writer.values())
