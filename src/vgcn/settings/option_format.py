"""Formatting of option names in messages: as flags in the CLI, and as keywords in Python."""

from collections.abc import Iterator
from contextlib import contextmanager

_is_cli = False  # Not a ContextVar, because the threads that read images also need the value.


@contextmanager
def use_cli_wording() -> Iterator[None]:
    global _is_cli
    previous, _is_cli = _is_cli, True
    try:
        yield
    finally:
        _is_cli = previous


def select_wording(cli_text: str, python_text: str) -> str:
    return cli_text if _is_cli else python_text


def format_flag(name: str) -> str:
    """Return the option's name, such as ``--n-segments`` or ``n_segments``."""
    return select_wording("--" + name.replace("_", "-"), name)


def format_option(name: str, value: object = ...) -> str:
    """Return the option as it is passed: ``--level 0``, ``level=0``, or ``level=`` if no value."""
    flag = format_flag(name)
    if value is ...:
        return select_wording(flag, f"{name}=")
    return select_wording(flag if value is True else f"{flag} {value}", f"{name}={value!r}")
