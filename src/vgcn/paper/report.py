"""Output of the experiments' results as Markdown, JSON and plots."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vgcn.storage.files import write_atomically

PAGE_FILE = "results.md"
RESULTS_FILE = "results.json"
PNG_METADATA = {"Software": "vgcn reproduce"}  # Identifies the figures that this command wrote.


@dataclass
class Section:
    """The result of one experiment. The field names are the keys in RESULTS_FILE."""

    title: str
    text: str
    table: Sequence[Sequence[str | float]] = field(default_factory=list)  # Row 0 is the header.
    pictures: list[str] = field(default_factory=list)
    numbers: object = None  # The unrounded values of the table, in JSON types.

    def to_markdown(self) -> str:
        rows = ["| " + " | ".join(map(str, row)) + " |" for row in self.table]
        if rows:
            rows.insert(1, "|---" * len(self.table[0]) + "|")
        image_links = [f"![{self.title}]({name})" for name in self.pictures]
        return "\n\n".join(
            filter(None, [f"## {self.title}", self.text, "\n".join(rows), *image_links])
        )


def read_sections(directory: Path) -> dict[str, Section]:
    """Return the saved sections, or {} if RESULTS_FILE is missing or has another schema."""
    with suppress(OSError, ValueError, TypeError, AttributeError):
        saved = json.loads((directory / RESULTS_FILE).read_bytes())
        sections = {name: Section(**section) for name, section in saved.items()}
        if saved == _to_json(sections):
            return sections
    return {}


def render_page(sections: dict[str, Section]) -> str:
    parts = ["# The paper's experiments", *(section.to_markdown() for section in sections.values())]
    return "\n\n".join(parts) + "\n"


def write_sections(directory: Path, sections: dict[str, Section]) -> None:
    with (
        write_atomically(directory / PAGE_FILE) as page_path,
        write_atomically(directory / RESULTS_FILE) as results_path,
    ):
        page_path.write_text(render_page(sections), encoding="utf-8")
        results_path.write_text(json.dumps(_to_json(sections), indent=1) + "\n", encoding="utf-8")


def _to_json(sections: dict[str, Section]) -> dict[str, object]:
    return {name: asdict(section) for name, section in sections.items()}


def create_subplots(
    count: int, columns: int | None = None, inches: float = 3.4
) -> tuple[Figure, list[Axes]]:
    columns = columns or count
    rows = -(-count // columns)
    figure = Figure((inches * columns + 0.4, inches * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def style_axes(
    axes: Axes, title: str, x_label: str, y_label: str, ticks: Sequence[float] = ()
) -> None:
    axes.set(title=title, xlabel=x_label, ylabel=y_label)
    if ticks:
        axes.set_xticks(ticks)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def save_figure(figure: Figure, directory: Path, name: str) -> str:
    """Save ``figure`` as the PNG file ``directory / name``, and return ``name``."""
    with write_atomically(directory / name) as temporary_path:
        figure.savefig(
            temporary_path, format="png", dpi=120, facecolor="white", metadata=PNG_METADATA
        )
    return name
