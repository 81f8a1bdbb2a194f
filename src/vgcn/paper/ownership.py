"""Detection of the files in the output directory that an earlier `vgcn reproduce` wrote."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from PIL import Image

from vgcn.paper.report import PAGE_FILE, PNG_METADATA, RESULTS_FILE, Section, render_page


def list_unmanaged_outputs(
    directory: Path, sections: dict[str, Section], figure_names: Iterable[str]
) -> list[Path]:
    """Return the result and figure paths that do not exist or that this command did not write.

    ``sections`` are those saved in ``directory``. An edited PAGE_FILE counts as the user's file.
    """
    managed = {name for section in sections.values() for name in section.pictures}
    if sections:
        managed.add(RESULTS_FILE)
        with suppress(OSError, ValueError):
            if (directory / PAGE_FILE).read_text(encoding="utf-8") == render_page(sections):
                managed.add(PAGE_FILE)
    paths = [
        directory / name for name in (RESULTS_FILE, PAGE_FILE, *figure_names) if name not in managed
    ]
    return [path for path in paths if not _has_png_metadata(path)]


def _has_png_metadata(path: Path) -> bool:
    """Recognise a figure that an interrupted run saved before listing it in RESULTS_FILE."""
    with suppress(OSError), Image.open(path, formats=["PNG"]) as image:
        return PNG_METADATA.items() <= image.info.items()
    return False
