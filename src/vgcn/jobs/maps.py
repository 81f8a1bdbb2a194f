"""Write the maps of many images, and format their statistics as JSON, text or a CSV row."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

from vgcn.prediction.classmap import ClassMap
from vgcn.settings.units import format_area
from vgcn.storage.files import FileLockedError, run_writers
from vgcn.storage.spreadsheets import make_class_column_names

# The output path of each input image, and the function that writes a map there.
type MapWriter = tuple[dict[Path, Path], Callable[[ClassMap, Path], None]]


class MapSummary(NamedTuple):
    """The statistics of one image's map. The field names are the keys of the JSON output."""

    path: str
    maps: list[str]
    regions: int
    shares: dict[str | int | float, float]
    areas: dict[str | int | float, float] | None
    area_unit: str | None
    unfamiliar_share: float | None

    @classmethod
    def from_class_map(cls, class_map: ClassMap, path: str, map_paths: list[str]) -> Self:
        return cls(
            path=path,
            maps=map_paths,
            regions=len(class_map.probabilities),
            shares=class_map.shares(),
            areas=class_map.areas(),
            area_unit=class_map.area_unit,
            unfamiliar_share=class_map.unfamiliar_share(),
        )

    def to_text(self) -> str:
        """Return one line for the image, then one per class by descending area."""
        heading = f"{self.path}: {self.regions:,} regions"
        if self.unfamiliar_share is not None:
            heading += f"; {self.unfamiliar_share:.1%} of the area is unfamiliar"
        lines = [format_heading(heading, self.maps)]
        name_width = max(len(str(name)) for name in self.shares)
        for name, fraction in sorted(self.shares.items(), key=lambda item: -item[1]):
            lines.append(f"  {name!s:{name_width}}  {fraction:6.1%}")
            if self.areas and self.area_unit:
                lines[-1] += f"  {format_area(self.areas[name], self.area_unit)}"
        return "\n".join(lines)

    def to_csv_row(self) -> dict[str, object]:
        return {
            "path": self.path,
            "regions": self.regions,
            "unfamiliar_share": self.unfamiliar_share,
            "unit": self.area_unit,
            **name_class_columns("share", self.shares),
            **name_class_columns("area", self.areas or dict.fromkeys(self.shares)),
        }


@dataclass
class MapJob:
    predict: Callable[[Path], ClassMap]
    writers: list[MapWriter]
    statistics_name = "shares and areas"

    @contextmanager
    def open(self, on_error: Callable[[str], None]) -> Iterator[Callable[[Path], MapSummary]]:
        """Yield a function that maps one image. Locked outputs are passed to ``on_error``."""

        def process_image(path: Path) -> MapSummary:
            class_map = self.predict(path)
            try:
                run_writers(
                    *(partial(save, class_map, outputs[path]) for outputs, save in self.writers)
                )
            except FileLockedError as error:
                on_error(str(error))
            map_paths = [str(outputs[path]) for outputs, _ in self.writers]
            return MapSummary.from_class_map(class_map, str(path), map_paths)

        yield process_image


def name_class_columns(prefix: str, values: dict) -> dict[str, object]:
    """Return ``values``, which are by class, by the names of their CSV columns."""
    return dict(zip(make_class_column_names(prefix, values), values.values(), strict=True))


def format_heading(heading: str, output_paths: list[str]) -> str:
    files = " and ".join(filter(None, [", ".join(output_paths[:-1]), *output_paths[-1:]]))
    return f"{heading}. Wrote {files}." if files else f"{heading}."
