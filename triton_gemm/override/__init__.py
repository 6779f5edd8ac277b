"""`tg.enable()`: torch's own products run our kernels (docs/internals/override.md)."""

import atexit

from triton_gemm import modes
from triton_gemm.core import rules
from triton_gemm.override import registration, tallies

_open_blocks: list["Enabled"] = []


class Enabled:
    """What `enable` returns. As a context manager, it restores the earlier state on leaving."""

    def __init__(self, earlier: modes.Settings) -> None:
        self._earlier = earlier

    def __enter__(self) -> None:
        with registration.lock:
            _open_blocks.append(self)

    def __exit__(self, *exception: object) -> None:
        with registration.lock:
            place = _open_blocks.index(self)
            del _open_blocks[place]
            if place < len(_open_blocks):  # another thread's block began later, and is still open
                _open_blocks[place]._earlier = self._earlier
            else:
                _switch(self._earlier.is_overridden, self._earlier.precision)

    def __repr__(self) -> str:
        return "<triton_gemm.enable()>"


def enable(*, precision: str | None = None) -> Enabled:
    """Run torch's products on our kernels wherever those are faster, in the whole process.

    Args:
        precision: For float32 products, as in `matmul`. None follows torch's settings.
    """
    rules.check_precision(precision)
    with registration.lock:
        block = Enabled(modes.for_torchs_products())
        _switch(True, precision)
    return block


@atexit.register  # Python's part of the kernels is about to go
def disable() -> None:
    """Give all products back to torch."""
    with registration.lock:
        _switch(False, None)


def _switch(is_on: bool, precision: str | None) -> None:
    was_on = modes.for_torchs_products().is_overridden
    if is_on and not was_on and registration.has_a_device():
        registration.install()
        tallies.reset()
    modes.set_override(is_on, precision)
    if was_on and not is_on and registration.has_a_device():
        registration.uninstall()
