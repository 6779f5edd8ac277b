"""Finding a checkpoint's safetensors files, and reading checked tensors from them."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from triton_gemm.quantized.checkpoints.settings import read_json


class Shards:
    """The tensors of all the files, which stay open until `stack` closes."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        path = _find(folder)
        if path.suffix == ".json":
            self._files = _open_indexed(path, stack)
        else:
            file = _open(path, stack)
            self._files = dict.fromkeys(file.keys(), file)
        self.unread = set(self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def has_8_bits(self, name: str) -> bool:
        return name in self and self._files[name].get_slice(name).get_dtype() in ("I8", "F8_E4M3")

    def read(
        self, name: str, dtypes: Sequence[torch.dtype], *shapes: Sequence[int]
    ) -> torch.Tensor:
        """The tensor, on the CPU. It must have one of these dtypes and one of these shapes."""
        from safetensors import SafetensorError

        if name not in self:
            raise ValueError(f"the checkpoint lacks {name}")
        file = self._files[name]
        shape = tuple(file.get_slice(name).get_shape())
        if shape not in map(tuple, shapes):
            raise ValueError(f"{name} has shape {shape}, but the model needs {tuple(shapes[0])}")
        try:
            tensor: torch.Tensor = file.get_tensor(name)
        except SafetensorError as error:
            raise ValueError(f"cannot read {name}: {error}") from None
        if tensor.dtype not in dtypes:
            raise ValueError(f"{name} is {tensor.dtype}, not {' or '.join(map(str, dtypes))}")
        self.unread.discard(name)
        return tensor


def _find(folder: Path) -> Path:
    """The index or the only file. AutoGPTQ names them after its settings."""
    usual = ("model.safetensors", "model.safetensors.index.json")
    for pattern in (*usual, "*.safetensors.index.json", "*.safetensors"):
        paths = sorted(folder.glob(pattern))
        if len(paths) > 1:
            names = ", ".join(path.name for path in paths)
            raise ValueError(f"{folder} has no model.safetensors.index.json to choose from {names}")
        if paths:
            return paths[0]
    raise ValueError(f"{folder} has no .safetensors file")


def _open(path: Path, stack: ExitStack) -> Any:
    from safetensors import SafetensorError, safe_open

    try:
        # A mapped file would count as the process's memory, and the model would depend on it.
        return stack.enter_context(safe_open(path, framework="pt", backend="pread"))
    except (OSError, SafetensorError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None


def _open_indexed(index: Path, stack: ExitStack) -> dict[str, Any]:
    weight_map = read_json(index).section("weight_map")
    by_shard: dict[str, list[str]] = {}
    for name in weight_map.values:
        by_shard.setdefault(weight_map.get(name, str, ""), []).append(name)
    if not by_shard:
        raise ValueError(f"{index} has no weight_map")
    files = {}
    for shard, names in by_shard.items():
        # Only the name is checked, because a snapshot in Hugging Face's cache is a folder of links.
        if shard in ("", "..") or Path(shard).name != shard:
            raise ValueError(f"{index} names {shard!r}, which is not a file name in its folder")
        file = _open(index.parent / shard, stack)
        if absent := set(names).difference(file.keys()):
            raise ValueError(f"{shard} lacks {min(absent)}, which {index.name} says it holds")
        files.update(dict.fromkeys(names, file))
    return files
