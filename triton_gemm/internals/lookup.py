"""Finds a private name, which any release of its library may change."""

from collections.abc import Callable
from importlib.metadata import version
from pkgutil import resolve_name
from typing import Any, NoReturn

NO_PUBLIC_WAY = object()

missing: set[str] = set()  # the tests require this to be empty


def find(names: str | list[str], public: object = NO_PUBLIC_WAY) -> Any:
    """The first of `names` that exists, or else `public`, or else a function that raises."""
    names = [names] if isinstance(names, str) else names
    for name in names:
        try:
            return resolve_name(name)
        except (ImportError, AttributeError):
            pass
    missing.add(names[0])
    return _refusal(names[0].replace(":", ".")) if public is NO_PUBLIC_WAY else public


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        library = name.partition(".")[0]
        raise RuntimeError(
            f"this call needs {name}, which {library} {version(library)} lacks. "
            f"Upgrade triton_gemm, or use an earlier {library}"
        )

    return refuse
