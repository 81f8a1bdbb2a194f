"""Match the bands of an image to those of a model, by the names that the file gives them."""

from vgcn.io.errors import PixelError
from vgcn.io.source import ImageInfo
from vgcn.settings.inputs import InputContract, ReadOptions
from vgcn.settings.option_format import format_option
from vgcn.storage.band_files import normalize_band_name


def choose_bands(
    info: ImageInfo, band_count: int, contract: InputContract, read_options: ReadOptions
) -> tuple[int, ...] | None:
    """Return the 1-based bands to read, in the model's order, or None for all as stored."""
    names, bands = info.band_names, contract.bands
    expected = (contract.pixel_format or read_options).band_names
    if names and expected:
        are_standard = all(map(normalize_band_name, (*names, *expected)))
        if set(expected) <= set(names):
            if are_standard or bands or len(names) == len(expected):
                bands = tuple(names.index(name) + 1 for name in expected)
                return None if bands == tuple(range(1, band_count + 1)) else bands
        elif are_standard and all(name.startswith("B") for name in (*names, *expected)):
            raise PixelError(
                f"has the bands {', '.join(names)}, but the model needs {', '.join(expected)}. "
                f"Add the missing bands, or select substitutes with {format_option('bands')}."
            )
    if not bands and band_count == 3 and info.colours not in (None, (0, 1, 2)):
        return tuple(index + 1 for index in info.colours or ())
    return bands
