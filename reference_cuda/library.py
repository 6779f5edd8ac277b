"""Builds CUDA sources with `load_inline`, caches the result, and loads it.

The kernels export plain C functions. That spares the build torch's headers, which would take
longer to compile than all the rungs.
"""

import ctypes
import fcntl
import functools
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

KERNELS = Path(__file__).with_name("kernels")
LADDER = KERNELS / "ladder.cu"

_environment_lock = threading.Lock()


@functools.cache
def entry_point(name: str, capability: int) -> Callable[..., bytes | None]:
    """sgemm_NAME(a, b, c, m, n, k, alpha, beta, stream), which returns None or an error."""
    try:
        return sgemm_function(ctypes.CDLL(str(build(LADDER, capability))), name)
    except OSError as error:
        cause = f"the CUDA ladder cannot use {_cache_folder()}: {error}"
        raise RuntimeError(f"{cause}; set TORCH_EXTENSIONS_DIR to another folder") from error


def sgemm_function(library: ctypes.CDLL, name: str) -> Callable[..., bytes | None]:
    pointer, size, scalar = ctypes.c_void_p, ctypes.c_int, ctypes.c_float
    function = library[f"sgemm_{name}"]
    function.argtypes = [*[pointer] * 3, *[size] * 3, scalar, scalar, pointer]
    function.restype = ctypes.c_char_p
    return function


def build(source: Path, capability: int) -> Path:
    """The shared library for `source`, which may include the files in kernels/.

    Raises `RuntimeError` with what is missing.
    """
    # A target in the flags makes torch ignore TORCH_CUDA_ARCH_LIST, which may name other GPUs.
    flags = ["-O3", f"-gencode=arch=compute_{capability},code=sm_{capability}"]
    digest = hashlib.sha256(repr((flags, torch.__version__)).encode())
    for file in (source, *sorted(KERNELS.glob("*.cuh"))):
        digest.update(file.read_bytes())
    name = f"{source.stem}_{digest.hexdigest()[:16]}"
    library = _cache_folder() / f"{name}.so"
    if library.exists():
        return library

    toolkit = find_toolkit()
    library.parent.mkdir(parents=True, exist_ok=True)
    # The kernel frees this lock if we are killed. Each build has a new folder and ends with a
    # rename, so torch's own lock file and a half-written library are never met again.
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for abandoned in library.parent.glob(f"{name}.building.*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        if not library.exists():
            with tempfile.TemporaryDirectory(prefix=f"{name}.building.", dir=library.parent) as new:
                _load_inline(name, source, flags, toolkit, new).replace(library)
    return library


def find_toolkit() -> Path:
    """The CUDA toolkit's root. nvcc is asked for it, since the one on PATH may be a wrapper."""
    homes = [os.environ.get(variable) for variable in ("CUDA_HOME", "CUDA_PATH")]
    places = [*(f"{home}/bin/nvcc" for home in homes if home), "nvcc", "/usr/local/cuda/bin/nvcc"]
    nvcc = next(filter(None, map(shutil.which, places)), None)
    if nvcc is None:
        raise RuntimeError(
            "the CUDA ladder needs the CUDA toolkit, and its nvcc is neither on PATH nor under "
            "CUDA_HOME or /usr/local/cuda"
        )
    steps = subprocess.run([nvcc, "--dryrun", "-E", "probe.cu"], capture_output=True, text=True)
    folder = re.search(r"^#\$ _HERE_=(.*)$", steps.stderr, re.MULTILINE)
    if folder is None:
        raise RuntimeError(f"the CUDA ladder needs a working nvcc, but {nvcc} says: {steps.stderr}")
    return Path(folder[1]).resolve().parent


def _load_inline(name: str, source: Path, flags: list[str], toolkit: Path, folder: str) -> Path:
    try:
        import ninja
        from torch.utils import cpp_extension  # slow to import, and a cached library does without
    except ImportError as error:
        raise RuntimeError(f"the CUDA ladder needs the Python package {error.name}") from None
    if torch.version.cuda is None:
        raise RuntimeError(f"the CUDA ladder needs a CUDA build of torch, not {torch.__version__}")
    libraries = [toolkit / "lib64", toolkit / "lib"]
    with _build_environment(cpp_extension, toolkit, ninja.BIN_DIR):
        try:
            cpp_extension.load_inline(
                name,
                cpp_sources="",
                cuda_sources=source.read_text(),
                extra_cuda_cflags=flags,
                extra_include_paths=[str(KERNELS)],
                extra_ldflags=[f"-Wl,-rpath,{path}" for path in libraries if path.is_dir()],
                build_directory=folder,
                is_python_module=False,
                no_implicit_headers=True,
            )
        except (RuntimeError, OSError, subprocess.SubprocessError) as error:
            raise RuntimeError(f"the CUDA ladder did not build with {toolkit}: {error}") from error
    (built,) = Path(folder).glob("*.so")
    return built


@contextmanager
def _build_environment(cpp_extension: Any, toolkit: Path, ninja_folder: str) -> Iterator[None]:
    """torch guessed the toolkit when it was imported, and seeks ninja on PATH alone."""
    with _environment_lock:
        home, path = cpp_extension.CUDA_HOME, os.environ.get("PATH", os.defpath)
        cpp_extension.CUDA_HOME = str(toolkit)
        os.environ["PATH"] = os.pathsep.join(filter(None, (path, ninja_folder)))
        try:
            yield
        finally:
            cpp_extension.CUDA_HOME, os.environ["PATH"] = home, path


def _cache_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or Path(cache, "torch_extensions")
    if Path(root).parts[:1] == ("~",):
        raise RuntimeError("the CUDA ladder finds no home folder; set TORCH_EXTENSIONS_DIR")
    return Path(root, "reference_cuda").absolute()
