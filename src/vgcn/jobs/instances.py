"""Write the objects of many images, and format their counts as JSON, text or a CSV row."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from vgcn.instances.components import ClassNames
from vgcn.instances.files import open_table_writer
from vgcn.instances.instance_map import InstanceMap
from vgcn.jobs.maps import format_heading, name_class_columns
from vgcn.prediction.classmap import ClassMap
from vgcn.settings.units import format_area
from vgcn.storage.files import FileLockedError, run_writers

if TYPE_CHECKING:
    from vgcn.prediction.region_predictor import RegionPredictor


class InstanceSummary(NamedTuple):
    """The counts of one image's objects. The field names are the keys of the JSON output."""

    path: str
    instances: list[str]
    objects: int
    counts: dict[str | int, int]
    densities: dict[str | int, float]
    valid_area: float
    valid_area_unit: str

    @classmethod
    def from_instance_map(cls, objects: InstanceMap, path: str, output_paths: list[str]) -> Self:
        return cls(
            path=path,
            instances=output_paths,
            objects=len(objects),
            counts=objects.counts,
            densities=objects.densities,
            valid_area=objects.valid_area,
            valid_area_unit=objects.area_unit,
        )

    def to_text(self) -> str:
        """Return one line for the image, then one per class by descending count."""
        noun = "object" if self.objects == 1 else "objects"
        area = format_area(self.valid_area, self.valid_area_unit)
        lines = [format_heading(f"{self.path}: {self.objects:,} {noun} in {area}", self.instances)]
        name_width = max((len(str(name)) for name in self.counts), default=0)
        for name, count in sorted(self.counts.items(), key=lambda item: -item[1]):
            density = format_area(self.densities[name], f"per {self.valid_area_unit}")
            lines.append(f"  {name!s:{name_width}}  {count:{len(f'{self.objects:,}')},}  {density}")
        return "\n".join(lines)

    def to_csv_row(self) -> dict[str, object]:
        return {
            "path": self.path,
            "objects": self.objects,
            "valid_area": self.valid_area,
            "valid_area_unit": self.valid_area_unit,
            **name_class_columns("count", self.counts),
            **name_class_columns("density", self.densities),
        }


def is_shared_table(template: Path) -> bool:
    """Return whether the output ``template`` is one CSV file for all images."""
    return template.suffix.lower() == ".csv" and "{name}" not in str(template)


def share_predictions(
    model: RegionPredictor,
    reading: dict[str, Any],
    min_area: float | str,
    background: ClassNames | None,
) -> tuple[Callable[[Path], ClassMap], Callable[[Path], InstanceMap]]:
    """Return `map` and `predict_instances`. Called in that order, they run ``model`` once."""
    predict = partial(
        model._predict_instances,
        channel_axis=model.channel_axis,
        reading=reading,
        min_area=min_area,
        background=background,
    )
    pending: dict[Path, InstanceMap] = {}

    def predict_map(path: Path) -> ClassMap:
        maps: list[ClassMap] = []
        pending.clear()
        pending[path] = predict(path, on_map=maps.append)
        return maps[0]

    return predict_map, lambda path: pending.pop(path) if path in pending else predict(path)


@dataclass
class InstanceJob:
    predict: Callable[[Path], InstanceMap]
    outputs: list[dict[Path, Path]]  # For each template, the output path of each image.
    shared_tables: list[Path]
    statistics_name = "counts and densities"

    @contextmanager
    def open(self, on_error: Callable[[str], None]) -> Iterator[Callable[[Path], InstanceSummary]]:
        """Yield a function like that of `MapJob.open`, and write ``shared_tables`` on exit."""

        def process_image(path: Path) -> InstanceSummary:
            objects, output_paths = self.predict(path), [outputs[path] for outputs in self.outputs]
            table = {"image": np.full(len(objects), str(path), object)} | objects.table
            try:
                run_writers(*(partial(objects.save, output_path) for output_path in output_paths))
            except FileLockedError as error:
                on_error(str(error))
            for append_table in table_writers:
                append_table(table)
            names = list(map(str, [*self.shared_tables, *output_paths]))
            return InstanceSummary.from_instance_map(objects, str(path), names)

        with ExitStack() as exit_stack:
            table_writers = [
                exit_stack.enter_context(open_table_writer(path)) for path in self.shared_tables
            ]
            yield process_image
