"""Finding a checkpoint's quantisation settings, and checking them as they are read."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from triton_gemm.core import files

# Where AutoGPTQ and AutoAWQ put their settings before transformers had a place for them.
_OWN_FILES = ("quantize_config.json", "quant_config.json")


@dataclass(frozen=True)
class Settings:
    """A JSON object. A null counts as absent, and `source` names the object in errors."""

    values: dict[str, Any]
    source: str

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        value = self.values.get(key)
        if value is None:
            return default
        if type(value) is not kind:
            raise ValueError(f"{self.source}: {key} is {value!r}, which is not a {kind.__name__}")
        return value

    def choice(self, key: str, *supported: Any, default: Any = None) -> Any:
        value = self.values.get(key)
        value = default if value is None else value.lower() if isinstance(value, str) else value
        if value not in supported:
            raise self.unsupported(key, "only " + " or ".join(map(repr, supported)))
        return value

    def section(self, key: str) -> "Settings":
        return Settings(self.get(key, dict, {}), f"{self.source}: {key}")

    def sections(self) -> dict[str, "Settings"]:
        return {key: self.section(key) for key in self.values}

    def spelling(self, *keys: str) -> str:
        """Whichever of a setting's names this checkpoint uses."""
        return next((key for key in keys if self.values.get(key) is not None), keys[0])

    def group_size(self, key: str = "group_size") -> int | None:
        """None means by channel."""
        size = self.get(key, int, 0)
        if size < 1 and size != -1:
            raise self.unsupported(key, "only a positive number or -1")
        return None if size == -1 else size

    def refuse(self, *keys: str) -> None:
        for key in keys:
            if self.values.get(key):
                raise self.unsupported(key, "it must be unset")

    def matches(self, pattern: str, layer: str) -> bool:
        try:
            return re.match(pattern, layer) is not None
        except re.error as error:
            raise ValueError(f"{self.source}: bad pattern {pattern!r}: {error}") from None

    def unsupported(self, key: str, reason: str) -> ValueError:
        value = self.values.get(key)
        return ValueError(f"{self.source}: {key} = {value!r} is not supported ({reason})")


def read_json(path: Path) -> Settings:
    with files.reading(path) as file:
        content = files.read(file)
    try:
        values = json.loads(content)
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise ValueError(f"{path} does not hold a JSON object")
    return Settings(values, path.name)


def find_settings(folder: Path) -> Settings:
    """The settings in config.json, with any that only the quantiser's own file has."""
    found = [read_json(folder / name) for name in _OWN_FILES if (folder / name).exists()]
    if (folder / "config.json").exists():
        config = read_json(folder / "config.json")
        found.insert(
            0, config.section(config.spelling("quantization_config", "compression_config"))
        )
    found = [settings for settings in found if settings.values]
    if not found:
        raise ValueError(
            f"{folder} is not a quantised checkpoint: it has no config.json with a "
            f"quantization_config, and no {' or '.join(_OWN_FILES)}"
        )
    merged: dict[str, Any] = {}
    source = " and ".join(settings.source for settings in found)
    for settings in found:
        for key, value in settings.values.items():
            if value is None:
                continue
            # GPTQ's two formats have the same shapes, so nothing later would notice the wrong one.
            if merged.setdefault(key, value) != value and key in ("checkpoint_format", "format"):
                raise ValueError(f"{source} disagree on {key}: {merged[key]!r} and {value!r}")
    return Settings(merged, source)
