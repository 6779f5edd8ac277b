"""The examples in the README and the manual run, and the synopses name real options."""

import re

import pytest

from tests import examples
from tests.support import ROOT
from triton_gemm.cli import main

each_page = pytest.mark.parametrize("page", examples.PAGES)


@each_page
@pytest.mark.usefixtures("may_enable")
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples.run_page(page)


@pytest.mark.parametrize(
    "block",
    [
        "```python\nimport triton_gemm as tg\ntg.gemm\n```",
        "```sh\ntriton-gemm tune 64x64x64 --quick\n```",
        "```sh\ntorchrun -m triton_gemm tune --shapes missing.csv\n```",
        "```sh\nmake everything\n```",
        "```sh\nunknown command\n```",
        "```csv\nm,n\n1,2\n```",
    ],
)
def test_a_broken_example_fails(block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.md").write_text(block)
    with pytest.raises((Exception, SystemExit), match=r"gemm|^2$|missing|everything|unknown|lacks"):
        examples.run_page(tmp_path / "page.md")


@pytest.mark.parametrize("page", [*examples.PAGES, "CHANGELOG.md"])
def test_every_link_leads_to_a_file_and_a_heading(page):
    source = ROOT / page
    prose = re.sub(r"```.*?```", "", source.read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = source.parent / name if name else source
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
        anchors = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
        assert not anchor or anchor in anchors, f"{name}#{anchor}"


def test_the_synopses_name_real_options(capsys):
    synopses = [
        line
        for page in examples.PAGES
        for language, text in examples.blocks(page)
        for line in re.sub(r"\n +", " ", text).splitlines()
        if not language and line.startswith("triton-gemm ")
    ]
    assert synopses
    for synopsis in synopses:
        command = re.match(r"triton-gemm((?: +[a-z]+)+)", synopsis)[1].split()
        with pytest.raises(SystemExit, match="0"):
            main([*command, "--help"])
        real = set(re.findall(r"--[\w-]+", capsys.readouterr().out))
        assert set(re.findall(r"--[\w-]+", synopsis)) <= real, synopsis
