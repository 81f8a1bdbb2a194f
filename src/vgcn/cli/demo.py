import sys
from importlib.metadata import distribution
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from vgcn.cli import common
from vgcn.cli.annotate import NoBrowser, Port, run_app
from vgcn.cli.startup import initialize_training
from vgcn.cli.summary import Summary, format_classification_run, format_segmentation_run
from vgcn.settings.checks import check_choice

if TYPE_CHECKING:
    from vgcn.runs.directory_lock import RunDirectoryLock

PHOTO_CREDIT = "Photo: danielbuechele, CC BY 2.0"


@common.with_settings("device")
def demo(
    name: Annotated[
        str,
        Argument(
            help="digits classifies images; strokes segments a photo from scribbles; annotate "
            "lets you draw them in the browser."
        ),
    ] = "digits",
    output: Annotated[
        Path, Option("--output", "-o", help="The directory for the model and the figure.")
    ] = Path("vgcn-demo"),
    overwrite: common.Overwrite = False,
    seed: common.Seed = 0,
    as_json: common.Json = False,
    port: Port = None,
    no_browser: NoBrowser = False,
    *,
    options: common.Options,
) -> None:
    """Train on built-in data and plot the result, or draw on a built-in photo. Works offline."""
    if check_choice("The demo", name, ("digits", "strokes", "annotate")) == "annotate":
        print(PHOTO_CREDIT, file=sys.stderr)
        class_names = "sky", "tower", "lake", "trees"
        options = {"backbone": "none"}
        run_app([_get_photo_path()], output / "annotate", class_names, port, no_browser, options)
        return
    initialize_training()
    from vgcn.runs.directory_lock import RunDirectoryLock

    is_segmentation = name == "strokes"
    options |= {"verbose": common.should_show_progress(), "backbone": "none"}
    run_demo = _run_strokes_demo if is_segmentation else _run_digits_demo
    with RunDirectoryLock(output, overwrite, is_demo=True, is_segmentation=is_segmentation) as lock:
        summary, figure_path = run_demo(lock, seed, options)
    format_run = format_segmentation_run if is_segmentation else format_classification_run
    common.print_result(
        as_json,
        summary | {"picture": str(figure_path)},
        f"{format_run(summary, output)}\nPicture: {figure_path}",
    )


def _get_photo_path() -> Path:
    """Locate scikit-learn's sample photo without importing that library, which takes a second."""
    return Path(str(distribution("scikit-learn").locate_file("sklearn/datasets/images/china.jpg")))


def _run_digits_demo(
    lock: RunDirectoryLock, seed: int, options: common.Options
) -> tuple[Summary, Path]:
    from vgcn.classifier import VGCNClassifier
    from vgcn.datasets.load import load_dataset
    from vgcn.reports.gallery import draw_test_images
    from vgcn.runs.classification import run_classification
    from vgcn.runs.run_directory import DIGITS_FIGURE_FILE

    model = VGCNClassifier(preset="fast", compactness=12.5, **options)
    digits = load_dataset("digits")
    summary, graphs = run_classification(
        model, digits, lock.directory, seed=seed, on_start=lambda _: lock.start_run()
    )
    draw_test_images(model, digits, graphs, figure_path := lock.directory / DIGITS_FIGURE_FILE)
    return summary, figure_path


def _run_strokes_demo(
    lock: RunDirectoryLock, seed: int, options: common.Options
) -> tuple[Summary, Path]:
    from importlib.resources import files

    from vgcn.annotations.load import load_annotated_dataset
    from vgcn.reports.segmentation_report import draw_scribble_demo
    from vgcn.runs.run_directory import STROKES_FIGURE_FILE
    from vgcn.runs.segmentation import run_segmentation
    from vgcn.segmenter import VGCNSegmenter

    model = VGCNSegmenter(**options)
    data = load_annotated_dataset(
        str(_get_photo_path()),
        str(files("vgcn.datasets") / "strokes.geojson"),
    )
    summary = run_segmentation(model, data, lock.directory, seed=seed, on_start=lock.start_run)
    figure_path = lock.directory / STROKES_FIGURE_FILE
    draw_scribble_demo(model.map(data.images[0]), data, figure_path, PHOTO_CREDIT)
    return summary, figure_path
