from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vgcn.cli import common
from vgcn.settings.declaration import READING_TOPIC, get_setting_fields
from vgcn.settings.graphs import GraphSettings

Port = Annotated[
    int | None,
    Option(min=0, max=65535, help="The app's port. By default, the first free one from 8426."),
]
NoBrowser = Annotated[bool, Option("--no-browser", help="Only print the app's URL.")]


@common.with_settings(
    *get_setting_fields(GraphSettings, READING_TOPIC), "region_size", "backbone", "n_jobs"
)
def annotate(
    output: Annotated[
        Path, Option("--output", "-o", help="The project directory to create or to continue.")
    ],
    images: Annotated[
        list[Path] | None,
        Argument(help="Image files or directories. An existing project needs none."),
    ] = None,
    model: Annotated[
        Path | None, Option(help="The run directory of a segmenter whose map to correct.")
    ] = None,
    annotations: common.Annotations = None,
    class_field: common.ClassField = None,
    class_map: common.ClassMapFile = None,
    background: common.Background = None,
    ignore: common.Ignore = None,
    port: Port = None,
    no_browser: NoBrowser = False,
    *,
    options: common.Options,
) -> None:
    """Draw on images in the browser, and see the map follow each stroke."""
    from vgcn.datasets.directories import find_images
    from vgcn.interactive.web_app import EXPORT_DIRECTORY

    options |= {"model": model, "annotations": annotations, "ignore": ignore or None}
    options |= {"class_field": class_field, "class_map": class_map, "background": background}
    class_names = () if model else ("Class 1", "Class 2")
    export_directory = (output / EXPORT_DIRECTORY).resolve()  # It may be inside an image directory.
    paths = find_images(common.expand_wildcards(images or []))
    paths = [path for path in paths if export_directory not in path.resolve().parents]
    run_app(paths, output, class_names, port, no_browser, options)


def run_app(
    paths: list[Path],
    project_directory: Path,
    default_class_names: Sequence[str],
    port: int | None,
    no_browser: bool,
    options: common.Options,
) -> None:
    """Open a project, give it ``default_class_names`` if it has no classes, and serve it."""
    from vgcn.interactive.segmenter import InteractiveSegmenter
    from vgcn.interactive.server import bind_socket, lock_project, run_server
    from vgcn.interactive.web_app import CLASS_COLOURS

    with (
        lock_project(project_directory),
        bind_socket(port) as listener,
        InteractiveSegmenter(paths, project_directory, **options) as editor,
        lock_project(project_directory),  # A new project has a directory only now.
    ):
        if not editor.class_names:
            for name, colour in zip(default_class_names, CLASS_COLOURS, strict=False):
                editor.add_class(name, colour)
        run_server(editor, project_directory, listener, open_browser=not no_browser)
