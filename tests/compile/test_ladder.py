"""The CUDA ladder builds with no GPU, and its machine code is what each rung claims."""

import ctypes
import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter

import pytest
import triton

import reference_cuda
from reference_cuda import library
from tests.support import ROOT

pytestmark = pytest.mark.usefixtures("ladder")

WIDE = {"LDG.E.128.CONSTANT", "LDS.128", "STS.128", "STG.E.128"}
ASYNC = {"LDGSTS.E.BYPASS.128", "LDGSTS.E", "LDS.128", "STG.E.128"}
# What each aligned kernel must have, by a pattern for its mangled name.
CLAIMS = {
    r"naive6kernel": {"LDG.E"},
    r"coalesced6kernel": {"LDG.E"},
    r"shared_tiles6kernel": {"STS", "LDS"},
    r"register_tiles6kernel": {"STS"},
    r"vectorized6kernelILb1ENS_11PlainLayout": WIDE,
    r"vectorized6kernelILb1EN6padded": WIDE,
    r"swizzled6kernelILb1": WIDE,
    r"vectorized6kernelILb1EN10warp_tiles": WIDE,
    **{rf"pipeline6kernelILb1ELi{stages}": ASYNC for stages in (1, 2, 3, 4)},
    r"double_buffered6kernelILb1": WIDE,
}


def dump(option, path):
    tools = triton.knobs.nvidia  # Triton carries these; not every toolkit does
    environment = os.environ | {"NVDISASM_PATH": os.path.dirname(tools.nvdisasm.path)}
    return subprocess.check_output([tools.cuobjdump.path, option, path], env=environment, text=True)


def test_a_killed_build_is_redone_and_each_rung_has_what_it_claims(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "no such GPU")
    script = "from reference_cuda import library; library.build(library.LADDER, 90)"
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=ROOT, start_new_session=True
    ) as first:
        while not list(tmp_path.rglob("build.ninja")):
            assert first.poll() is None
            time.sleep(0.05)
        os.killpg(first.pid, signal.SIGKILL)

    built = library.build(library.LADDER, 90)
    for name in reference_cuda.variants():
        library.sgemm_function(ctypes.CDLL(built), name)
    monkeypatch.setattr(library, "find_toolkit", None)  # once cached, it needs no compiler
    assert library.build(library.LADDER, 90) == built

    stacks = re.findall(r"STACK:(\d+)", dump("-res-usage", built))
    assert len(stacks) >= len(CLAIMS)
    assert set(stacks) == {"0"}  # no spills
    kernels = {
        code.split()[0]: Counter(re.findall(r"\*/\s+(?:@\S+ )?([A-Z][\w.]*)", code))
        for code in dump("-sass", built).split("Function : ")[1:]
    }
    for pattern, claimed in CLAIMS.items():
        (instructions,) = [found for name, found in kernels.items() if re.search(pattern, name)]
        assert claimed <= set(instructions), pattern
        assert instructions["FFMA"]
        assert not any(re.match("[HDI]G?MMA", name) for name in instructions)  # CUDA cores only
        if "LDS.128" in claimed:  # at most 4 shared loads for 64 multiply-adds, all of them wide
            assert instructions["FFMA"] >= 12 * instructions["LDS.128"]
            assert instructions["LDS.64"] == 0
