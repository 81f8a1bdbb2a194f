"""The class of a shape or a mask value, as an annotation file states it."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from vgcn.datasets.samples import normalize_unicode

BACKGROUND = "background"
OBJECT = "object"  # The class of objects in a format that need not name one.
VOID = "unlabelled"
MAX_CLASS_NUMBER = 10**9 - 1  # A larger number is a name, because a class raster cannot store it.
MAX_LISTED_LABELS = 12
_ALWAYS_IGNORED_NAMES = ("void", "ignore", VOID, "unlabeled")
# Control characters, surrogates and noncharacters, which XML, UTF-8 or a terminal cannot represent.
_UNPRINTABLE_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]+")

type Colour = tuple[int, int, int]


class Label(NamedTuple):
    """What a file states about a class. A label whose fields are all None means unlabelled."""

    name: str | None = None
    value: int | None = None
    colour: Colour | None = None

    @classmethod
    def from_name(cls, name: object, colour: Colour | None = None) -> Label:
        """Return the label with a printable ``name``. ``_background_`` becomes `BACKGROUND`."""
        if isinstance(name, list | dict):
            raise ValueError("a class name is a list or an object, not text")
        if name is None or not (text := sanitize_name(str(name))):
            return cls()
        return cls(BACKGROUND if text.strip("_").casefold() == BACKGROUND else text, None, colour)

    @classmethod
    def from_text(cls, text: str) -> Label:
        """Return a label with a value if ``text`` is a class number, and otherwise with a name."""
        text = sanitize_name(text)
        if re.fullmatch("0|[1-9][0-9]{0,17}", text) and int(text) <= MAX_CLASS_NUMBER:
            return cls(value=int(text))
        return cls(text or None)

    @property
    def identifier(self) -> str | int | None:
        """The name, or else the value, or else the colour as ``#rrggbb``."""
        if self.name is None and self.value is None:
            return self.colour and format_colour(self.colour)
        return self.value if self.name is None else self.name

    @property
    def aliases(self) -> list[str]:
        """The case-folded name, value and ``#rrggbb`` colour. Black is also the value 0."""
        colour = self.colour or (None if self.value is None else (self.value,) * 3)
        value = 0 if self.value is None and colour == (0, 0, 0) else self.value
        aliases = self.name, value, colour and format_colour(colour)
        return [str(alias).casefold() for alias in aliases if alias is not None]

    def has_alias(self, text: str) -> bool:
        return sanitize_name(text).casefold() in self.aliases

    def is_ignored(self, ignore: Iterable[str] = ()) -> bool:
        return (
            self.identifier is None
            # LabelMe writes `__ignore__`, and QuPath writes `Ignore*`.
            or (self.name or "").strip("_*").casefold() in _ALWAYS_IGNORED_NAMES
            or any(map(self.has_alias, ignore))
        )


def sanitize_name(name: str) -> str:
    """Return ``name`` in NFC and stripped, with a space for each run of unprintable characters."""
    return normalize_unicode(_UNPRINTABLE_PATTERN.sub(" ", name).replace("\xa0", " ")).strip()


def parse_colour(colour: object) -> Colour | None:
    """Parse ``#rrggbb`` or a list of 8-bit integers. Return None for anything else."""
    if isinstance(colour, str) and re.fullmatch("#[0-9a-fA-F]{6}", colour):
        return unpack_rgb(int(colour[1:], 16))
    match colour:
        case [int(red), int(green), int(blue), *_] if {red, green, blue} <= set(range(256)):
            return int(red), int(green), int(blue)
    return None


def unpack_rgb(packed: int) -> Colour:
    return packed >> 16 & 255, packed >> 8 & 255, packed & 255


def format_colour(colour: Iterable[int]) -> str:
    return "#" + "".join(f"{channel:02x}" for channel in colour)


def format_labels(labels: Iterable[Label]) -> str:
    names = list(
        dict.fromkeys(str(label.identifier) for label in labels if label.identifier is not None)
    )
    return ", ".join(names[:MAX_LISTED_LABELS]) + (", ..." if names[MAX_LISTED_LABELS:] else "")
