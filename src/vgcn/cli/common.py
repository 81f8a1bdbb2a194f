"""Options and output helpers that several commands share."""

import glob
import inspect
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import Field
from functools import wraps
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Argument, Option

from vgcn.settings.checks import check_thread_count, parse_band_numbers
from vgcn.settings.declaration import MACHINE_TOPIC, TRAINING_TOPIC, get_setting_fields
from vgcn.settings.graphs import GraphSettings
from vgcn.settings.inputs import ReadOptions, parse_nodata
from vgcn.settings.training import FitOptions, Recipe
from vgcn.settings.units import parse_length

if TYPE_CHECKING:
    from vgcn.annotations.annotation import AnnotatedDataset, Legend
    from vgcn.prediction.image_predictor import ImagePredictor
    from vgcn.prediction.region_predictor import RegionPredictor

type Options = dict[str, Any]  # The settings given on the command line, as keyword arguments.
type Command = Callable[..., None]

ANNOTATIONS_TOPIC = "Annotations"
SETTING_FIELDS = {
    field.name: field
    for owner in (GraphSettings, Recipe, FitOptions)
    for field in get_setting_fields(owner)
}


def _with_help_text(name: str, help_text: str) -> Field:
    field = copy(SETTING_FIELDS[name])
    field.metadata = MappingProxyType({**field.metadata, "help": help_text})
    return field


# The settings that control how a trained model reads its input images.
READ_SETTINGS = (
    _with_help_text(
        "bands", "The bands that match the model's, if these files have another band order."
    ),
    _with_help_text("value_range", "The pixel values that map to the model's black and white."),
    _with_help_text(
        "mpp",
        "The pixel size, such as 0.5um or 10m: of these images or of the training images, "
        "whichever is unknown.",
    ),
    _with_help_text("level", "Read this pyramid level without resampling to the model's scale."),
    SETTING_FIELDS["nodata"],
    SETTING_FIELDS["mask"],
)

Data = Annotated[
    str,
    Argument(
        help="A directory with a subdirectory per class, a CSV of paths and labels, a directory "
        "of IDX or npz files, a saved graph set or its shards, or one of digits, mnist, "
        "fashion-mnist, cifar10 and cifar100."
    ),
]
Run = Annotated[Path, Argument(help="The run directory that train wrote.")]
Json = Annotated[bool, Option("--json", help="Print JSON instead of text.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace existing output files.")]
Scheduler = Annotated[
    str | None,
    Option(
        help="Run on the workers of this Dask scheduler.",
        metavar="ADDRESS",
        rich_help_panel=MACHINE_TOPIC,
    ),
]
Annotations = Annotated[
    Path | None,
    Option(
        help="Masks or vector shapes that label the images' pixels: a file or a directory.",
        rich_help_panel=ANNOTATIONS_TOPIC,
    ),
]
ClassField = Annotated[
    str | None,
    Option(help="The attribute that holds each shape's class.", rich_help_panel=ANNOTATIONS_TOPIC),
]
ClassMapFile = Annotated[
    Path | None,
    Option(
        help="A CSV file that gives the class of each mask value, colour or name. It renames and "
        "merges classes.",
        rich_help_panel=ANNOTATIONS_TOPIC,
    ),
]
Background = Annotated[
    str | None,
    Option(
        help="The class of everything that is not drawn; or a mask value, such as 0 or 255, that "
        "is a real class.",
        rich_help_panel=ANNOTATIONS_TOPIC,
    ),
]
Ignore = Annotated[
    list[str] | None,
    Option(
        help="A class to exclude from training and evaluation: a name, a number or #rrggbb. May "
        "be repeated.",
        rich_help_panel=ANNOTATIONS_TOPIC,
    ),
]
Task = Annotated[
    str | None,
    Option(
        help="instance separates objects, and semantic does not. auto (the default) separates them "
        "if the masks number them.",
        rich_help_panel=ANNOTATIONS_TOPIC,
    ),
]
Split = Annotated[
    str,
    Option(
        help="auto keeps the data's own splits and groups, groups makes new splits from its "
        "groups, random ignores both, and paper splits 60,000 images 80/20.",
        rich_help_panel=TRAINING_TOPIC,
    ),
]
Group = Annotated[
    str | None,
    Option(
        help="A CSV column, or a regular expression on file names, that defines groups. A "
        "group is never divided between splits.",
        rich_help_panel=TRAINING_TOPIC,
    ),
]
Seed = Annotated[
    int,
    Option(
        min=0,
        max=2**32 - 1,
        help="The random seed of the split and of training.",
        rich_help_panel=TRAINING_TOPIC,
    ),
]


def with_settings(*settings: Field | str) -> Callable[[Command], Command]:
    """Add a flag for each setting to a command, which receives the given ones as ``options``."""
    fields = [SETTING_FIELDS[item] if isinstance(item, str) else item for item in settings]

    def add_flags(command: Command) -> Command:
        @wraps(command)
        def run_command(**arguments: object) -> None:
            values = {field.name: arguments.pop(field.name) for field in fields}
            options: Options = {name: value for name, value in values.items() if value is not None}
            if "n_jobs" in options:
                check_thread_count("--n-jobs", options["n_jobs"])
            command(**arguments, options=options)

        declared = inspect.signature(command).parameters.values()
        parameters = [parameter for parameter in declared if parameter.name != "options"]
        parameters += map(_make_flag_parameter, fields)
        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {item.name: item.annotation for item in parameters}
        return run_command

    return add_flags


def _make_flag_parameter(field: Field) -> inspect.Parameter:
    option = Option(help=field.metadata["help"], rich_help_panel=field.metadata["topic"])
    parses_text = field.metadata["check"][0] in (parse_length, parse_band_numbers, parse_nodata)
    value_type: Any = str if parses_text else field.type
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[value_type | None, option],
    )


def open_model(run_directory: Path, options: Options) -> ImagePredictor | RegionPredictor:
    """Load a model. Pop its hardware options from ``options``, and validate the read options."""
    from vgcn.loading import load_predictor

    hardware_options = {
        field.name: options.pop(field.name)
        for field in get_setting_fields(FitOptions, MACHINE_TOPIC)
        if field.name in options
    }
    ReadOptions.from_keywords(**{name: options[name] for name in options if name != "region_size"})
    return load_predictor(run_directory, verbose=should_show_progress(), **hardware_options)


class AnnotationOptions(NamedTuple):
    """The flags that say where the annotations are and how to read them."""

    annotations: Path | None
    class_field: str | None
    class_map: Path | None
    background: str | None
    ignore: Sequence[str] | None
    task: str | None = None

    def is_annotated(self, data: str) -> bool:
        """Return whether ``data`` has pixel-level annotations instead of image-level labels."""
        from vgcn.annotations.load import has_annotations

        if self.annotations or has_annotations(data):
            return True
        if any(self._replace(task=None if self.task == "auto" else self.task)):
            raise ValueError(
                "--task, --class-field, --class-map, --background and --ignore require "
                "annotations. Add --annotations."
            )
        return False

    def load_dataset(
        self,
        data: str | Path,
        *,
        group: str | None = None,
        legend: Legend | None = None,
        quiet: bool = False,
    ) -> AnnotatedDataset:
        from vgcn.annotations.load import load_annotated_dataset

        return load_annotated_dataset(
            data,
            self.annotations,
            class_field=self.class_field,
            class_map=self.class_map,
            background=self.background,
            ignore=self.ignore or (),
            task=self.task or "auto",
            group=group,
            legend=legend,
            quiet=quiet,
        )


def check_split_options(split: str, group: str | None) -> None:
    if group is not None and split in ("random", "paper"):
        raise ValueError(f"--split {split} ignores groups. Remove either it or --group.")


def expand_wildcards(paths: list[Path]) -> list[Path]:
    """Expand glob patterns such as ``*.png`` on Windows, where the shell does not."""
    if sys.platform != "win32":
        return paths
    return [
        Path(match)
        for path in map(str, paths)
        for match in ([path] if Path(path).exists() else sorted(glob.glob(path)) or [path])  # noqa: PTH207
    ]


def should_show_progress() -> bool:
    """Return whether stderr is a terminal, so that pipes and logs get no progress output."""
    return sys.stderr.isatty()


def print_result(as_json: bool, result: Mapping[str, object], text: str) -> None:
    print(json.dumps(result) if as_json else text)


def resolve_output_paths(
    input_paths: list[Path], template: Path, alternative_fix: str = ""
) -> dict[Path, Path]:
    """Map each input to ``template`` with ``{name}`` replaced by its stem. Reject collisions."""
    input_by_output: dict[Path, Path] = {}
    for path in input_paths:
        output = Path(str(template).replace("{name}", path.stem))
        if (other := input_by_output.setdefault(output, path)) != path:
            fix = "Rename one" if other.stem == path.stem else "Put {name} in the output's name"
            raise ValueError(
                f"{other} and {path} would both be written to {output}. {fix}{alternative_fix}."
            )
    return {path: output for output, path in input_by_output.items()}
