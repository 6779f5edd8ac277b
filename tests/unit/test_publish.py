"""The README and the manual show the recorded run."""

import re
from xml.etree import ElementTree

import reference_cuda
from bench import ladder_tables
from bench.invented import invented_run
from bench.publish import CHART, DETAILS_PAGE, LADDER_PAGE, RECORDED, ROOT, publications
from bench.targets import ACCURACY_CASE, LADDER_CASE
from triton_gemm.report.results import OURS, Entry, Run

STALE = "run `python -m bench.publish`"


def drawn(svg):
    """What does not depend on matplotlib's release: the labels, and the dots' colours."""
    tree = ElementTree.fromstring(svg)
    texts = (text.text for text in tree.findall(".//{*}text"))
    dots = (re.search(r"fill: (#\w+)", use.get("style", "")) for use in tree.findall(".//{*}use"))
    return sorted(texts), sorted(dot[1] for dot in dots if dot)


def test_the_published_figures_are_those_of_the_recorded_run():
    files = publications(Run.load(RECORDED))
    assert drawn(files.pop(CHART)) == drawn((ROOT / CHART).read_text()), STALE
    for name, text in files.items():
        assert text == (ROOT / name).read_text(), STALE


def test_another_run_changes_every_file_and_shows_inductor_and_wrong_results():
    run = invented_run(12)
    run.results[0].entries[1] = Entry(OURS, False, None)
    run.results[-1].case = ACCURACY_CASE
    files = publications(run)
    assert re.search(r"\| softmax \| \S+ \(1.00.\) \|.*\| yes ", files.pop(DETAILS_PAGE))
    assert drawn(files.pop(CHART)) != drawn((ROOT / CHART).read_text())
    assert files.pop(LADDER_PAGE).count("The recorded run has no such figures") == 3
    for text in files.values():
        assert "Against Inductor" in text
        assert "without 1 WRONG" in text
        assert "| `large` | large 16-bit" not in text


def test_the_ladder_lists_every_rung_and_gives_a_wrong_one_no_speed():
    run = Run.load(RECORDED)
    cubed = next(result for result in run.results if result.case == LADDER_CASE)
    cubed.entries = [
        Entry(e.name, False, None) if e.name == "cuda padded" else e for e in cubed.entries
    ]
    speeds = {row["Name"].strip("`"): row["4096x4096x4096"] for row in ladder_tables.rungs(run)}
    assert list(speeds) == [*reference_cuda.variants(), "Triton", "cuBLAS"]
    assert [name for name, speed in speeds.items() if speed == "-"] == ["padded"]
