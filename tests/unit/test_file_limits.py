"""A file past the size limit is refused at once, and left as it is."""

import builtins
import io
import os

import pytest

import triton_gemm as tg
from tests.support import assert_exact, integers
from tests.unit.test_store import record
from triton_gemm.core import files
from triton_gemm.tuning import store, upkeep
from triton_gemm.tuning.store import Records, Store

HUGE = 8 * 2**30


@pytest.fixture
def huge(store_path):
    store_path.write_text(record().to_line() + "\n")
    os.truncate(store_path, HUGE)  # a hole, which takes no room
    yield store_path
    assert store_path.stat().st_size == HUGE
    store_path.unlink()


def test_a_product_runs_beside_a_huge_store(huge):
    a = integers(4, 4)
    with pytest.warns(UserWarning, match="larger than the limit of 256 MiB"):
        assert_exact(tg.mm(a, a), a, a)


@pytest.mark.parametrize(
    "command",
    [
        "store list",
        "store prune",
        "store prune --dry-run",
        "store merge {huge} --into {other}",
        "store merge {other}",
        "report {huge}",
        "report /dev/zero",
        "tune --dry-run --shapes {huge}",
    ],
)
def test_each_command_names_the_limit(command, huge, cli, tmp_path):
    (other := tmp_path / "other.jsonl").touch()
    message = cli(*command.format(huge=huge, other=other).split(), status=2)
    assert "larger than the limit of 256 MiB" in message


def test_a_store_never_grows_past_the_limit(store_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", len(record().to_line()) + 100)
    Store(store_path).save(record())
    with pytest.raises(OSError, match="size limit"):
        Store(store_path).save(record())
    assert len(Records.read(store_path).all) == 1


def test_reading_ends_where_a_file_is_plainly_no_store(store_path, monkeypatch):
    monkeypatch.setattr(store, "_MOST_COMPLAINTS", 10)
    store_path.write_text(record().to_line() + "\nx" * 1000)
    records = Records.read(store_path)
    assert len(records.all) == 1
    assert ["only up to line 12" in complaint for complaint in records.complaints] == [True]


def test_pruning_opens_the_store_once(store_path, monkeypatch):
    """An SMB share refuses a second descriptor's writes while the first holds the lock."""
    lines = [record().to_line().replace('"date": "2', f'"date": "{year}') for year in (1, 2)]
    store_path.write_text("\n".join(lines) + "\n")
    opened = []

    def counting(path, *args, **options):
        opened.append(os.fspath(path))
        return builtins.open(path, *args, **options)

    monkeypatch.setattr(io, "open", counting)
    assert len(upkeep.prune(Store(store_path), old=False, dry_run=False).removed) == 1
    assert opened.count(str(store_path)) == 1
    assert store_path.read_text() == lines[1] + "\n"
