"""Importing optional dependencies."""

from importlib import import_module
from types import ModuleType


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or raise a `ValueError` that names the `extra` that `purpose` requires."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ValueError(
            f'{purpose} needs the package {error.name}. Install it: pip install "vgcn[{extra}]"'
        ) from None
