"""`tg.enable()` with an empty cache: Python serves until the extension is built.

The tests of the override run under both. These are of the change from one to the other.
"""

import os

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import triton_gemm as tg
from tests.support import DEVICE, run_python
from tests.workers import wait_until
from triton_gemm.override import extension

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core")

START = """
import os, pathlib, threading, time, warnings
import torch, triton_gemm as tg
from tests.interpreter.test_override import *
from tests.overriding import take_all
from tests.workers import wait_until
from triton_gemm.precompile import background

take_all()
background.start = lambda: None
folder = pathlib.Path(os.environ["TMPDIR"])

def is_in_python():
    return "in Python" in kernels()[0]
"""


@pytest.fixture
def run(tmp_path):
    """Its compiler waits for the file `go`, and then copies the real binary."""
    compiler = tmp_path / "c++"
    compiler.write_text(f"""#!/bin/bash
echo >> {tmp_path}/starts
until [ -e {tmp_path}/go ]; do sleep 0.05; done
[ -e {tmp_path}/fail ] && echo "no such header" && exit 1
cp {extension.Build().result()} "${{@: -1}}"
""")
    compiler.chmod(0o700)
    variables = {"CXX": compiler, "TMPDIR": tmp_path, "TRITON_CACHE_DIR": tmp_path / "cache"}
    variables = {name: str(x) for name, x in variables.items()} | {"TRITON_GEMM_WORKERS": "1"}
    yield lambda script: run_python("-c", START + script, **variables)
    (tmp_path / "go").touch()


def test_no_product_of_any_thread_goes_to_torch_meanwhile(run):
    run("""
before, stop, counts = kernels(), threading.Event(), []
x, y = normal(16, 600), normal(600, 8)
tg.enable()
first = x @ y
assert is_in_python() and tg.summary().taken == 1

def multiply():
    count = 0
    while not stop.is_set():
        assert torch.equal(x @ y, first)
        count += 1
    return count

with ThreadPoolExecutor(2) as pool:
    running = [pool.submit(multiply) for _ in range(2)]
    (folder / "go").touch()
    wait_until(lambda: not is_in_python(), seconds=60)
    time.sleep(0.1)
    stop.set()
assert tg.summary().taken == 1 + sum(each.result() for each in running)
left_to_torch()
assert tg.summary().left == 1
tg.disable()
assert kernels() == before
""")


def test_programs_do_not_wait_for_the_build_and_share_one(run, tmp_path):
    for _ in range(2):
        run("tg.enable(); assert is_taken() and is_in_python()")
    (tmp_path / "go").touch()
    wait_until(lambda: list((tmp_path / "cache").glob("*.so")), seconds=20)
    run("tg.enable(); assert not is_in_python() and is_taken()")
    assert (tmp_path / "starts").read_text() == "\n"
    assert not list(tmp_path.glob("*.log"))


def test_a_build_that_fails_warns_once_and_changes_no_result(run, tmp_path):
    (tmp_path / "fail").touch()
    run("""
tg.enable()
(folder / "go").touch()
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    wait_until(lambda: is_taken() and caught, seconds=60)
    time.sleep(0.2)
    assert is_taken()
assert ["no such header" in str(x.message) for x in caught] == [True]
tg.disable()
with tg.enable():
    assert is_taken()
""")
    assert not list((tmp_path / "cache").glob("triton_gemm-*"))


def test_a_later_override_and_a_thread_that_tunes_keep_working(run):
    run("""
tg.enable()
(folder / "go").touch()
with ThreadPoolExecutor(1) as pool, tg.modes.bypassing_the_override():
    tg.override.extension.build().result()
    time.sleep(0.2)
    assert pool.submit(is_taken).result() and not is_taken()
with another_librarys_override() as calls:
    wait_until(lambda: is_taken() and "in Python" not in kernels()[-1], seconds=60)
    calls.clear()
    left_to_torch()
    assert is_taken() and tg.summary().left == 1 and calls == [torch.complex128, A.dtype]
    tg.disable()
    assert not is_taken()
""")


class Plain(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **kwargs or {})


class Subclass(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return super().__torch_dispatch__(operator, types, args, kwargs or {})


@pytest.mark.usefixtures("each_override", "taking_all")
@pytest.mark.filterwarnings("ignore:Warning only once")
@pytest.mark.parametrize("with_keyset", [False, True])
def test_an_earlier_override_in_python_still_gets_modes_and_subclasses(with_keyset):
    z, calls = torch.eye(2, dtype=torch.complex128, device=DEVICE), []

    def kernel(*args, out):
        calls.append(len(args))
        return out.copy_(z)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mm.out", kernel, DEVICE.upper(), with_keyset=with_keyset)
        for switch in (tg.enable, tg.disable):
            switch()
            with Plain(), torch._C._DisableTorchDispatch():
                assert torch.equal(torch.mm(z, z, out=0 * z), z)
            assert torch.equal(torch.mm(z.as_subclass(Subclass), z, out=0 * z), z)
            assert torch.equal(torch.mm(z, z, out=(0 * z).as_subclass(Subclass)), z)
    assert calls == [2 + with_keyset] * 6
