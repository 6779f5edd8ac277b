"""This process's place among those that a launcher such as `torchrun` started."""

import os
import time
from collections.abc import Mapping
from typing import NamedTuple

import torch

_POLL_S = 0.1


class Rank(NamedTuple):
    number: int = 0
    world_size: int = 1
    local: int | None = None  # its number on this machine, if the launcher says

    @classmethod
    def current(cls) -> "Rank":
        number, world_size, local = map(_read, ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
        if number is None or world_size is None:
            return cls()
        if number >= world_size:
            raise ValueError(f"RANK is {number}, but must be under WORLD_SIZE, {world_size}")
        return cls(number, world_size, local)

    def add_up(self, counts: Mapping[str, int]) -> dict[str, int] | None:
        """Wait for every rank, and sum their counts. None unless `torchrun` started several."""
        if self.world_size == 1 or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            return None
        agent = torch.distributed.TCPStore(
            os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        )
        attempt = f"triton_gemm/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
        for name, count in (*counts.items(), ("finished", 1)):
            agent.add(f"{attempt}/{name}", count)
        while agent.add(f"{attempt}/finished", 0) < self.world_size:
            time.sleep(_POLL_S)  # the store's own wait would not notice Ctrl-C
        return {name: agent.add(f"{attempt}/{name}", 0) for name in counts}


def _read(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None
