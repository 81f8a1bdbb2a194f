"""Give each image its label source, by a named format or else by the names in a layout."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from vgcn.annotations.accounting import Accounting
from vgcn.annotations.formats.registry import (
    MASK_FORMATS,
    YOLO,
    MaskFormat,
    ShapeFormat,
    detect_format,
)
from vgcn.annotations.label_sources import (
    NOT_GIVEN,
    WITHOUT_LABELS,
    LabelSource,
    MaskLayers,
    MaskWithTable,
    read_and_record_shapes,
)
from vgcn.annotations.labels import OBJECT, Label
from vgcn.annotations.layouts import (
    Layout,
    find_parallel_mask_directory,
    find_sidecar_files,
    iter_shape_candidates,
    make_layout,
    select_masks,
)
from vgcn.annotations.mask_encoding import is_binary_mask
from vgcn.annotations.mask_statistics import compute_mask_statistics
from vgcn.annotations.pairing import (
    find_class_layers,
    find_object_files,
    match_listed_images,
    pair_files,
)
from vgcn.annotations.shape_collection import BACKGROUND_LABEL, ShapeCollection, ShapeOptions
from vgcn.datasets.directories import DirectoryTree, scan_directory_tree
from vgcn.datasets.samples import TEST, TRAIN
from vgcn.io.images import open_source
from vgcn.settings.option_format import select_wording

BINARY_SAMPLE_SIZE = 16  # The number of masks that must be binary for directories to be classes.
# Files with these endings accompany an image or a dataset, and are not annotations.
_METADATA_SUFFIXES = (".aux.xml", ".shp.xml", "dataset.json", ".txt")
_NNUNET_SPLITS = {"Tr": TRAIN, "Ts": TEST}

type Sources = dict[Path, LabelSource]  # By image, in the order of the images.


class FormatMatch(NamedTuple):
    mask_format: MaskFormat
    images: dict[Path, tuple[str, ...]]  # The root, the key and the split of each image.
    masks: dict[tuple[str, ...], Path]


def find_mask_format(images: list[Path], masks: list[Path]) -> FormatMatch | None:
    """Return the first named format by which one of ``masks`` labels one of ``images``."""
    mask_paths = list(map(_normalize_path, masks))
    for mask_format in MASK_FORMATS:
        mask_keys = _match_paths(mask_format.mask_pattern, masks, mask_paths)
        if mask_keys:
            image_paths = list(map(_normalize_path, images))
            image_keys = _match_paths(mask_format.image_pattern, images, image_paths)
            if not set(mask_keys.values()).isdisjoint(image_keys.values()):
                return FormatMatch(mask_format, image_keys, {k: p for p, k in mask_keys.items()})
    return None


def _normalize_path(path: Path) -> str:
    return os.path.abspath(path).replace(os.sep, "/")  # noqa: PTH100 - It also collapses "..".


def _match_paths(pattern: str, files: list[Path], paths: list[str]) -> dict[Path, tuple[str, ...]]:
    matches = zip(files, map(re.compile(pattern).fullmatch, paths), strict=True)
    return {
        file: (match["root"], match["key"], match.groupdict().get("split", ""))
        for file, match in matches
        if match
    }


@dataclass
class Matcher:
    """Finds the label sources of images, and accounts for every file that it does not use.

    Attributes:
        is_strict: Whether an annotation without an image is an error.
        splits: The splits that a named format has declared, by image.
    """

    options: ShapeOptions
    accounting: Accounting
    is_strict: bool
    splits: dict[Path, int] = field(default_factory=dict)

    def match_data(self, data: DirectoryTree | Path, annotations: Path | None) -> Sources:
        """Match a directory or one image. Without ``annotations``, search in it and beside it."""
        if isinstance(data, Path):
            images, root = [data], data.parent
            if not annotations and (files := find_sidecar_files(data)):
                return self._match_layout(Layout(images, root, files, root))
        else:
            images, root = list(data.iter_images()), data.path
            if not annotations and (sources := self._match_tree(images, root, data, False)):
                return sources
        if annotations := annotations or find_parallel_mask_directory(root):
            return self.match_images(images, root, annotations)
        raise _make_no_annotations_error(data if isinstance(data, Path) else root)

    def match_images(self, images: list[Path], root: Path, annotations: Path) -> Sources:
        """Match ``images``, which are below ``root``, to an annotation file or directory."""
        if annotations.is_dir():
            tree = scan_directory_tree(annotations, quiet=True)
            if sources := self._match_tree(images, root, tree, True):
                return sources
            raise _make_no_annotations_error(annotations)
        if len(images) > 1:  # The images' directory may also hold this file, or other masks.
            masks = set(select_masks(images, root))
            masks.update(
                path
                for path in images
                if path.name == annotations.name and path.samefile(annotations)
            )
            images = [path for path in images if path not in masks]
        shape_format = detect_format(annotations)
        if len(images) == 1 and not (shape_format and shape_format.lists_images):
            return self._match_named_format(images, [annotations]) or {images[0]: annotations}
        return self._match_layout(Layout(images, root, [annotations], annotations.parent))

    def _match_tree(
        self, images: list[Path], root: Path, tree: DirectoryTree, is_explicit: bool
    ) -> Sources:
        """Return {} if ``tree`` has no annotations."""
        if sources := self._match_named_format(images, list(tree.iter_images())):
            return sources
        if not (layout := make_layout(images, root, tree, is_explicit=is_explicit)).files:
            return {}
        for file in sorted(set(iter_shape_candidates(tree)) - set(layout.files)):
            if detect_format(file):
                reason = "of boxes, since there are other annotations"
                self.accounting.record_skipped("file", reason, file, is_expected=True)
            elif not file.name.lower().endswith(_METADATA_SUFFIXES):
                self.accounting.record_skipped("file", "in no known annotation format", file)
        return self._match_layout(layout)

    def _match_named_format(self, images: list[Path], masks: list[Path]) -> Sources:
        """Return {} if the paths are in no named format."""
        if not (match := find_mask_format(images, masks)):
            return {}
        mask_format, roots = match.mask_format, {root for root, _, _ in match.masks}
        tables = {root: mask_format.read_classes(Path(root)) for root in roots}
        split_lists = {root: mask_format.read_splits(Path(root)) for root in roots}
        sources: Sources = {}
        images_by_mask: dict[Path, Path] = {}
        for image, (root, key, split_name) in match.images.items():
            if (mask := match.masks.get((root, key, split_name))) is None:
                self.accounting.record_skipped("image", WITHOUT_LABELS, image)
                continue
            if (other := images_by_mask.setdefault(mask, image)) != image:
                raise ValueError(
                    f"{mask} is the mask of both {other} and {image}. If these are channels, "
                    "combine them into one multi-channel TIFF file."
                )
            sources[image] = MaskWithTable(mask, table) if (table := tables[root]) else mask
            self.accounting.record_format(mask, mask_format.name)
            if (split := _NNUNET_SPLITS.get(split_name, split_lists[root].get(key))) is not None:
                self.splits[image] = split
        for file in sorted({*images, *masks} - {*match.images, *images_by_mask}):
            reason = f"that are not the {mask_format.name} class mask of an image in the data"
            self.accounting.record_skipped("file", reason, file, is_expected=True)
        return sources

    def _match_layout(self, layout: Layout) -> Sources:
        if not layout.images:
            raise ValueError(
                f"{layout.image_root} contains only masks. Pass the image directory as the data."
            )
        if _has_shared_file(layout):
            images = _exclude_rasterized_labels(layout)
            for image in set(layout.images) - set(images):
                reason = "that look like a rasterized copy of the shapes"
                self.accounting.record_skipped("file", reason, image, is_expected=True)
            return dict.fromkeys(images, layout.files[0])
        formats = {file: detect_format(file) for file in layout.files}
        listings = [file for file, item in formats.items() if item and item.lists_images]
        sources = self._pair_by_name(
            layout, {file: formats[file] for file in formats if file not in listings}
        )
        for file in listings:
            shapes = read_and_record_shapes(file, self.options, self.accounting)
            assert isinstance(shapes, dict)
            names, unmatched = match_listed_images(file, list(shapes), layout.images)
            for name in unmatched:
                self._reject_if_strict(layout, f"{name} in {file}", len(unmatched))
                self.accounting.record_skipped("image", NOT_GIVEN, name, is_expected=True)
            for image, name in names.items():
                if sources.setdefault(image, shapes[name]) is not shapes[name]:
                    raise ValueError(
                        f"{image} has labels in {file} and in another file. Pass only one file or "
                        "directory as the annotations."
                    )
        if not sources:
            raise ValueError(
                f"No annotation file in {layout.annotation_root} matches {layout.images[0]}. Name "
                "the file after the image, or list the pairs in a CSV file with the columns path "
                "and mask."
            )
        for image in layout.images:
            if image not in sources:
                self.accounting.record_skipped("image", WITHOUT_LABELS, image)
        return {image: sources[image] for image in layout.images if image in sources}

    def _pair_by_name(self, layout: Layout, formats: dict[Path, ShapeFormat | None]) -> Sources:
        sources: Sources = {}
        mask_files = [file for file in formats if not formats[file]]
        if layers := find_object_files(layout.images, mask_files):
            for image, masks in layers.items():
                sources[image] = MaskLayers(tuple((mask, Label(OBJECT)) for mask in masks), True)
            unmatched = sorted(set(formats).difference(*layers.values()))
        elif layers := _find_binary_layers(layout, mask_files):
            self.accounting.add_note(
                "Each directory of black-and-white masks is read as one class."
            )
            for image, masks in layers.items():
                sources[image] = MaskLayers(
                    tuple((mask, Label.from_name(mask.parent.name)) for mask in masks)
                )
            unmatched = sorted(set(formats).difference(*layers.values()))
        else:
            pairs, unmatched = pair_files(
                layout.images, layout.image_root, list(formats), layout.annotation_root
            )
            sources.update(pairs)
            # In YOLO, an image without objects needs no file.
            directories = {image.parent for image, file in pairs.items() if formats[file] is YOLO}
            for image in layout.images:
                if image not in sources and image.parent in directories:
                    self.accounting.add_note("An image without a YOLO file is read as background.")
                    sources[image] = ShapeCollection(str(image), [], BACKGROUND_LABEL)
        for file in unmatched:
            self._reject_if_strict(layout, str(file), len(unmatched))
            self.accounting.record_skipped(
                "file", "without an image in the data", file, is_expected=True
            )
        return sources

    def _reject_if_strict(self, layout: Layout, name: str, count: int) -> None:
        if self.is_strict:
            remainder = f" and {count - 1} more" if count > 1 else ""
            raise ValueError(
                f"There is no image in {layout.image_root} for the labels {name}{remainder}. "
                "Labels are matched to images by directory and file name. Add the image, correct "
                "the name or remove the labels."
            )


def _make_no_annotations_error(path: Path) -> ValueError:
    return ValueError(
        f"Found no masks or shapes for {path}. Pass them "
        f"{select_wording('with --annotations', 'too')}, or list each image's file in a CSV file "
        "with the columns path and mask."
    )


def _find_binary_layers(layout: Layout, masks: list[Path]) -> dict[Path, list[Path]]:
    layers = find_class_layers(layout.images, layout.image_root, masks, layout.annotation_root)
    sample = masks[:: len(masks) // BINARY_SAMPLE_SIZE + 1] if layers else []
    return layers if all(is_binary_mask(compute_mask_statistics(mask)) for mask in sample) else {}


def _has_shared_file(layout: Layout) -> bool:
    """Return whether ``layout`` has one georeferenced file, which labels the scenes under it."""
    file, shape_format = layout.files[0], detect_format(layout.files[0])
    if (
        len(layout.files) > 1
        or len(layout.images) == 1
        or (shape_format and (shape_format.lists_images or not shape_format.has_fields))
    ):
        return False
    return all(
        open_source(path).info.place
        for path in (layout.images[0], *([] if shape_format else [file]))
    )


def _exclude_rasterized_labels(layout: Layout) -> list[Path]:
    """Drop single-band images with the stem of the shapes: often they are these, rasterized."""
    same_stem = [image for image in layout.images if image.stem == layout.files[0].stem]
    other_images = [image for image in layout.images if image not in same_stem]
    if not same_stem or not other_images or open_source(other_images[0]).shape[2] == 1:
        return layout.images
    return [
        image
        for image in layout.images
        if image not in same_stem or open_source(image).shape[2] > 1
    ]
