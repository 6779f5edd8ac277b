"""`store list`, `merge` and `prune`, which must lose nothing by accident."""

import json
import threading
from dataclasses import replace

import pytest

from tests.support import SAMPLES
from tests.unit.test_store import CONFIG, record
from triton_gemm.tuning import upkeep
from triton_gemm.tuning.store import Records, Store


def line(date, **fields):
    saved = replace(record(), date=f"2026-{date}", timings=((CONFIG, 1.5),))
    return json.dumps(json.loads(saved.to_line()) | fields).encode() + b"\n"


FOREIGN = [
    b"# tuned for the release\r\n",
    b"\xff\xfe cut\n",
    line("01-01", version=2),
    line("01-01", epilogue="relu"),
    line("09-09", epilogue="gelu"),
    line("09-09", config="later-64x64x64-warps4-stages3-group8"),
]


def test_list_shows_the_record_that_each_problem_uses(cli, store_path):
    assert cli("store", "list") == f"0 records in {store_path}\n"
    store_path.write_bytes(line("02-02", time_us=7) + line("01-01") + b"cut")
    _, row, total = cli("store", "list").splitlines()
    assert row.split()[4:12] == f"mm 64x64x64 bf16 ntn 16,16,16 1 {CONFIG} 7".split()
    assert total.startswith(f"1 records in {store_path}, and 1 that")
    assert "line 3" in cli.stderr
    assert "1000x1001x1003  tf32" in cli("store", "list", SAMPLES / "store-v1.jsonl")


def test_merge_adds_each_missing_line_once(cli, store_path, tmp_path):
    mine = line("01-01") + line("02-02")[:40]
    store_path.write_bytes(mine)
    theirs = tmp_path / "theirs" / "store.jsonl"
    theirs.parent.mkdir()
    theirs.write_bytes(b"\xef\xbb\xbf" + b"".join([line("01-01"), line("03-03"), *FOREIGN]))
    assert cli("store", "merge", theirs.parent, theirs).startswith("7 lines added")
    merged = mine + b"\n" + line("03-03") + b"".join(FOREIGN).replace(b"\r", b"")
    assert store_path.read_bytes() == merged
    assert cli("store", "merge", theirs, store_path).startswith("0 lines added")
    cli("store", "merge", store_path, "--into", tmp_path / "new" / "all.jsonl")
    assert (tmp_path / "new" / "all.jsonl").read_bytes() == store_path.read_bytes() == merged


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["merge", SAMPLES / "store-v1.jsonl", "missing.jsonl"], "cannot read the store"),
        (["merge", SAMPLES / "store-v1.jsonl", SAMPLES / "shapes-v1.csv"], "is not a store"),
        (["merge", SAMPLES / "results-v1.json"], "is not a store"),
        (["prune", "missing.jsonl"], "cannot read the store"),
        (["list", "missing.jsonl"], "cannot read the store"),
    ],
)
def test_a_bad_file_changes_nothing(cli, store_path, arguments, message):
    assert message in cli("store", *arguments, status=2)
    assert not store_path.exists()


def test_prune_removes_only_what_a_newer_record_replaces(cli, store_path):
    other_triton = line("05-05", triton="3.1.0")
    kept = [line("03-03"), *FOREIGN, other_triton, line("01-01", m=60), line("01-01", gpu="A100")]
    before = b"".join([line("02-02"), line("03-03"), *kept, line("01-01")])
    store_path.write_bytes(before)
    assert "3 records would be removed" in cli("store", "prune", "--dry-run")
    assert store_path.read_bytes() == before
    cli("store", "prune")
    assert store_path.read_bytes() == b"".join(kept)
    assert "0 records removed" in cli("store", "prune")
    assert store_path.with_name("store.jsonl.bak").read_bytes() == before
    cli("store", "prune", store_path, "--old")
    assert store_path.read_bytes() == b"".join(kept).replace(other_triton, b"")


def test_a_writer_that_waits_for_prune_keeps_its_record(store_path, monkeypatch):
    store_path.write_bytes(line("01-01") + line("02-02"))
    writer = threading.Thread(target=Store(store_path).save, args=(record(m=128),))
    sort_out = upkeep._sort_out

    def while_a_writer_arrives(*args, **kwargs):
        writer.start()
        writer.join(0.3)
        return sort_out(*args, **kwargs)

    monkeypatch.setattr(upkeep, "_sort_out", while_a_writer_arrives)
    assert len(upkeep.prune(Store(store_path), old=False, dry_run=False).removed) == 1
    writer.join()
    assert [saved.m for saved in Records.read(store_path).all] == [64, 128]
