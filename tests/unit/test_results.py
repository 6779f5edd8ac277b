"""Results files: every version opens whole, and a bad one gets its cause."""

import json
import resource
from dataclasses import asdict

import pytest

from bench.invented import GPU, invented_run
from tests.support import SAMPLES
from triton_gemm.report.results import FORMAT_VERSION, Ceilings, Run


def holds(new, old):
    """Whether every value in `old` is in `new`, in the same place."""
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_each_version_opens_whole(version, tmp_path):
    sample, again = SAMPLES / f"results-v{version}.json", tmp_path / "again.json"
    original = json.loads(sample.read_text())
    assert original["version"] == version
    Run.load(sample).save(again)
    for result in original["results"]:
        if result["case"]["suite"] == "ladder":  # these ran as "ieee", whatever the file said
            result["case"]["dtype"] = "ieee"
    assert holds(json.loads(again.read_text()), original | {"version": FORMAT_VERSION})


def test_version_1_claims_nothing_that_it_did_not_measure():
    run = Run.load(SAMPLES / "results-v1.json")
    assert run.ceilings == Ceilings()
    assert not any(result.trials for result in run.results)
    assert all(result.sweep is None and result.case.count is None for result in run.results)


@pytest.mark.parametrize("version", [2, 3, 4])
def test_an_invented_sample_says_so(version):
    assert Run.load(SAMPLES / f"results-v{version}.json").environment["gpu"] == GPU


def test_the_file_is_whole_after_each_result_and_is_not_rewritten(tmp_path):
    whole, path = invented_run(5), tmp_path / "results.json"
    run = Run(whole.environment, True, whole.date, ceilings=whole.ceilings, rows=whole.rows)
    with run.saving(path) as add:
        inode = path.stat().st_ino
        for done, result in enumerate(whole.results):
            assert Run.load(path).results == whole.results[:done]
            add(result)
    assert asdict(Run.load(path)) == asdict(run) == asdict(whole)
    assert path.stat().st_ino == inode


def test_a_full_disk_leaves_the_earlier_results(tmp_path):
    run, path = invented_run(2), tmp_path / "results.json"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with run.saving(path) as add:
        resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 99, limits[1]))
        try:
            with pytest.raises(OSError, match="no room"):
                add(run.results[0])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert Run.load(path) == invented_run(2)


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ('"version": 1', '"version": 99', "it is version 99; this release reads 1 to"),
        ('"version": 1', '"version": [1]', "it is version [1]"),
        ("triton-gemm-results", "other", "its format is not"),
        ('"results"', '"outcomes"', "it lacks 'results'"),
        ('"timed": true,', "", "it lacks 'timed'"),
        ('"timed": true', '"timed": "yes"', "timed is 'yes', but must be true or false"),
        ('"m": 4096', '"m": "4096"', "results[0].case.m is '4096', but must be a whole number"),
        ("2658.27", "NaN", "results[0].entries[0].time_us is nan"),
        ("2658.27", "-1", "results[0].entries[0].time_us is -1"),
        ("2658.27", "1e999", "time_us is inf"),
        ("254.0", '"many"', "counters['registers'] is 'many'"),
        ('"entries": []', '"entries": {}', "results[1].entries is {}, but must be a list"),
        ('"entries": []', '"entries": [3]', "entries[0] is 3, but must be an object"),
        ('"noise"', '"hum"', "results[0] has the unknown field 'hum'"),
        ("13.13\n }\n}", "13.", "it is not JSON"),
        ("13.13", "[" * 10**5, "it is not JSON"),
    ],
    ids=lambda text: text[:24],
)
def test_a_malformed_file_gets_the_place_and_the_cause(before, after, message, tmp_path):
    path = tmp_path / "results.json"
    path.write_text((SAMPLES / "results-v1.json").read_text().replace(before, after))
    with pytest.raises(ValueError, match="cannot read results from") as raised:
        Run.load(path)
    assert message in str(raised.value)
