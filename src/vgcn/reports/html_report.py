"""Write the self-contained HTML report of a classification run."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from vgcn.annotations.accounting import format_skipped_items
from vgcn.classifier import VGCNClassifier
from vgcn.graphs.graphset import GraphSet
from vgcn.reports.annotation_text import format_class_area, format_division
from vgcn.reports.figures import ImageRenderer, Images, draw_learning_curves
from vgcn.reports.predictions import Predictions, find_suspects
from vgcn.storage.files import write_atomically

# The maximum length of each section. The run's CSV and JSON files have the complete lists.
MAX_ROWS = {"mistakes": 12, "suspects": 24, "conflicts": 12, "confusions": 20, "groups": 15}
MAX_MATRIX_CLASSES = 30  # Above this, list the most frequent confusions instead of a matrix.


def write_report(
    path: Path,
    metrics: dict[str, Any],
    model: VGCNClassifier,
    graphs: GraphSet,
    images: Images | None,
    test_predictions: Predictions,
) -> None:
    """Write the report. ``images`` holds the image of each graph, or is None for saved graphs."""
    mistakes = find_suspects(model.classes_, graphs, test_predictions)
    render_template(
        path,
        "report.html",
        run=metrics,
        curves=metrics["history"] and draw_learning_curves(metrics["history"]),
        renderer=ImageRenderer(model, graphs, images),
        mistakes=sorted(mistakes, key=lambda row: -row["confidence"]),
        max_rows=MAX_ROWS,
        max_matrix_classes=MAX_MATRIX_CLASSES,
    )


def render_template(path: Path, template: str, **values: object) -> None:
    environment = Environment(
        loader=PackageLoader("vgcn.reports", "."), autoescape=True, undefined=StrictUndefined
    )
    environment.filters |= {
        "percent": lambda value: "-" if value is None else f"{value:.1%}",
        "fraction": lambda value: "-" if value is None else f"{value:.3f}",
        "class_area": format_class_area,
        "division": format_division,
        "skipped_items": format_skipped_items,
        "file_name": _get_file_name,
        "sort_mistakes_first": lambda rows: sorted(
            rows, key=lambda row: (row["label"] == row["prediction"], row["confidence"])
        ),
    }
    html = environment.get_template(template).render(**values)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(html, encoding="utf-8", errors="backslashreplace")


def _get_file_name(image: str | int) -> str:
    """Strip the directories from a path, since reports are shared with others."""
    return Path(image).name if isinstance(image, str) else f"image {image}"
