"""One point of a kernel family's tuning space, and its string form."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

_EXAMPLE = "tma-128x256x64-warps8-stages4-group8"
_FORM = re.compile(r"(\w+)-(\d+)x(\d+)x(\d+)-warps(\d+)-stages(\d+)((?:-[a-z_]+\d+)*)", re.ASCII)


@dataclass(frozen=True, repr=False)
class Config:
    """Pass it, or `str()` of it, as `config=`. The fields are not public."""

    kernel: str
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    options: tuple[tuple[str, int], ...] = ()  # the family's own knobs

    @classmethod
    def parse(cls, text: "Config | str") -> "Config":
        if isinstance(text, Config):
            return text
        match = _FORM.fullmatch(text.strip())
        if match is None:
            raise ValueError(f"{text!r} is not a config; one looks like {_EXAMPLE!r}")
        kernel, *numbers, options = match.groups()
        block_m, block_n, block_k, num_warps, num_stages = map(int, numbers)
        knobs = tuple((name, int(value)) for name, value in re.findall(r"([a-z_]+)(\d+)", options))
        return cls(kernel, block_m, block_n, block_k, num_warps, num_stages, knobs)

    @cached_property
    def unordered(self) -> str:
        """Shared by configs that differ only in tile order."""
        return re.sub(r"-group\d+", "", str(self))

    @cached_property
    def binary(self) -> str:
        """Shared by configs that differ only in options that are not compiled in."""
        return re.sub(r"-(stream|cluster_.|half_[a-z]+)\d+", "", self.unordered)

    @property
    def block_batch(self) -> int:
        """The matrices that one program takes."""
        return self.option("matrices") or 1

    @property
    def ping_pong(self) -> bool:
        return self.option("turns") > 0

    def option(self, name: str) -> int:
        """0 for an option that the config does not name."""
        return dict(self.options).get(name, 0)

    def with_option(self, name: str, value: int) -> "Config":
        others = tuple(option for option in self.options if option[0] != name)
        return replace(self, options=(*others, (name, int(value))) if value else others)

    def __hash__(self) -> int:  # part of a warm call's key; a string remembers its hash
        return hash(self.unordered)

    def __repr__(self) -> str:
        options = "".join(f"-{name}{value}" for name, value in self.options)
        return (
            f"{self.kernel}-{self.block_m}x{self.block_n}x{self.block_k}"
            f"-warps{self.num_warps}-stages{self.num_stages}{options}"
        )
