"""Map the labels in annotation files to class indices, in a new legend or in a model's legend."""

import colorsys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from vgcn.annotations.accounting import Accounting
from vgcn.annotations.annotation import INSTANCE_TASK, SEMANTIC_TASK, TASKS, Annotation, Legend
from vgcn.annotations.class_tables import WILDCARD, ClassMapLike, read_class_map
from vgcn.annotations.labels import (
    BACKGROUND,
    MAX_CLASS_NUMBER,
    OBJECT,
    VOID,
    Colour,
    Label,
    format_colour,
    format_labels,
    sanitize_name,
)
from vgcn.datasets.samples import index_classes
from vgcn.settings.checks import check_choice
from vgcn.settings.option_format import format_flag, format_option, select_wording

MAX_CLASSES = 1000
# For instance labels. The others are regions of interest, in which every object is outlined.
_BACKGROUND_NAMES = (BACKGROUND, "region*", "roi")
_HUE_STEP = 0.618034  # The golden ratio spreads any number of hues evenly.


class PendingAnnotation(NamedTuple):
    """The annotation of one image, before the classes of the dataset are known.

    The first of ``labels`` is that of the pixels where nothing is drawn.
    """

    file_name: str
    labels: list[Label]
    areas: np.ndarray  # Per label, in pixels.
    pixel_size: float | None  # In microns.
    build: Callable[[np.ndarray], Annotation]  # Takes the class index of each of `labels`.
    shape_ids: np.ndarray | None = None  # For `labels[1:]`, the index of the shape in its file.
    object_ids: np.ndarray | None = None  # Per label. Only instance labels have them.


@dataclass(frozen=True)
class LabelRules:
    """The options that decide the class of each label.

    Attributes:
        ignore: The aliases to treat as unlabelled, including those of ``legend``.
        class_map: The class for each alias, including those of ``legend``.
        background: The class of the pixels where nothing is drawn, or None.
        legend: The legend of a trained model, or None to create one.
        task: One of `TASKS`. It becomes `INSTANCE_TASK` once the labels are known to be objects.
    """

    ignore: tuple[str, ...]
    class_map: dict[str, str]
    background: Label | None
    legend: Legend | None
    task: str

    @classmethod
    def from_options(
        cls,
        ignore: Iterable[str | int] | str | int,
        class_map: ClassMapLike | None,
        background: str | int | None,
        legend: Legend | None,
        task: str,
    ) -> LabelRules:
        check_choice("task", task, TASKS)
        ignored = tuple(map(str, [ignore] if isinstance(ignore, str | int) else ignore))
        classes = dict(legend.class_map if legend else ())
        classes |= {} if class_map is None else read_class_map(class_map)
        label = None if background is None else Label.from_text(str(background))
        if label == Label():
            raise ValueError(f"{format_flag('background')} is empty. Pass a name or a mask value.")
        if label and label.name and label.name != BACKGROUND:
            classes.setdefault(BACKGROUND, label.name)
        rules = cls((*(legend.ignored if legend else ()), *ignored), classes, label, legend, task)
        if task == INSTANCE_TASK or (legend and legend.has_instances):
            return rules.for_instances()
        return replace(rules, task=SEMANTIC_TASK) if legend else rules

    @property
    def has_instances(self) -> bool:
        return self.task == INSTANCE_TASK

    def for_instances(self) -> LabelRules:
        """Return the rules for objects, in which ``background`` is another name of `BACKGROUND`."""
        name = self.class_map.get(BACKGROUND) or BACKGROUND
        class_map = {
            key: BACKGROUND if target == name else target
            for key, target in self.class_map.items()
            if key != BACKGROUND or not target
        }
        if self.background and self.background.identifier not in (0, BACKGROUND):
            class_map[self.background.aliases[0]] = BACKGROUND
        background = self.background and Label(BACKGROUND)
        return replace(self, class_map=class_map, background=background, task=INSTANCE_TASK)

    def names_label(self, label: Label) -> bool:
        """Return whether ``ignore`` or a row of the class map has an alias of ``label``."""
        return any(map(label.has_alias, self.ignore)) or any(
            alias in self.class_map for alias in label.aliases
        )

    def has_rule_for(self, label: Label) -> bool:
        """Return whether an option states what ``label`` means."""
        return (
            self.names_label(label)
            or WILDCARD in self.class_map
            or (self.background is not None and str(self.background.value) in label.aliases)
        )

    def rename_label(self, label: Label) -> Label:
        """Return ``label`` with the class that the class map or the background gives it."""
        if label.value is not None and label.value > MAX_CLASS_NUMBER:
            label = Label(label.name or str(label.value), None, label.colour)
        target = next((self.class_map[key] for key in label.aliases if key in self.class_map), None)
        if self.has_instances:
            is_region = target is None and (label.name or "").casefold() in _BACKGROUND_NAMES
            if is_region or (label.name == BACKGROUND and target != ""):
                target = BACKGROUND
        elif target is None and self.background:
            if label.name == VOID and label.value == self.background.value:
                return label._replace(name=None)
            if label.identifier in (0, "#000000"):
                target = self.background.name
        if target is None and not label.is_ignored() and label.name not in self._target_names:
            target = self.class_map.get(WILDCARD)
        if target is None:
            return label
        renamed = Label.from_text(target or VOID)
        return label._replace(name=renamed.name) if renamed.name else renamed

    @cached_property
    def _target_names(self) -> set[str | None]:
        return {*self.class_map.values(), *([self.background.name] if self.background else [])} - {
            None
        }


def resolve_classes(
    first_files: dict[Label, str], rules: LabelRules, accounting: Accounting
) -> tuple[dict[Label, int], Legend]:
    """Return the class index of each label that is not ignored, and the legend.

    ``first_files`` holds each label with the first file that contains it.
    """
    renamed = {label: rules.rename_label(label) for label in first_files}
    _report_unused_options([*renamed, *renamed.values()], rules, accounting)
    renamed = {
        label: new_label
        for label, new_label in renamed.items()
        if not new_label.is_ignored(rules.ignore) and not any(map(label.has_alias, rules.ignore))
    }
    if not renamed:
        raise ValueError(
            f"Nothing is labelled in {next(iter(first_files.values()))} or any other annotation, "
            "apart from ignored classes. Annotate some regions, or ignore fewer classes."
        )
    if legend := rules.legend:
        if rules.has_instances:
            first = str(legend.classes[0]).casefold()
            names = BACKGROUND, dict(legend.class_map).get(BACKGROUND, "").casefold()
            if first not in (*names, "0", "#000000"):
                raise ValueError(
                    f"The model's first class is {legend.classes[0]}, not a background, so its "
                    f"objects cannot be scored. Remove {format_option('task', INSTANCE_TASK)}."
                )
            legend = legend._replace(has_instances=True)
        return {
            label: _find_class_index(legend, new_label, first_files[label])
            for label, new_label in renamed.items()
        }, legend
    labels = list(renamed.values())
    if rules.has_instances:
        if all(label.name == BACKGROUND for label in labels):
            raise ValueError(
                f"There is no object in {next(iter(first_files.values()))} or any other "
                "annotation. Outline some objects, or ignore fewer classes."
            )
        labels.append(Label(BACKGROUND))
    legend = _build_legend(labels, rules)
    indices = {str(name): index for index, name in enumerate(legend.classes)}
    return {label: indices[str(new.identifier)] for label, new in renamed.items()}, legend


def _report_unused_options(labels: list[Label], rules: LabelRules, accounting: Accounting) -> None:
    aliases = {alias for label in labels for alias in label.aliases}
    classes = f"The classes are {format_labels(labels)}."
    for text in rules.ignore[len(rules.legend.ignored) if rules.legend else 0 :]:
        if sanitize_name(text).casefold() not in aliases:
            accounting.add_note(f"There is no class {text} to ignore. {classes}")
    # A row with a value and a colour has two keys, of which one need match.
    used_classes = {name for key, name in rules.class_map.items() if key in aliases}
    unused_keys = [
        Label(key)
        for key, name in rules.class_map.items()
        if name not in used_classes and key not in (WILDCARD, BACKGROUND)
    ]
    if unused_keys and not rules.legend:
        accounting.add_note(
            f"The class map lists {format_labels(unused_keys)}, which no annotation has. {classes}"
        )


def _build_legend(labels: list[Label], rules: LabelRules) -> Legend:
    """Order the classes by value if all have one, or else by name with the background first."""
    merged: dict[str, Label] = {}
    for label in sorted(labels, key=lambda label: (label.value is None, label.value or 0)):
        first = merged.setdefault(str(label.identifier), label)
        merged[str(label.identifier)] = first._replace(colour=first.colour or label.colour)
    if len(merged) > MAX_CLASSES:
        raise ValueError(
            f"The labels have {len(merged):,} classes: {format_labels(labels)}. They look like "
            f"object IDs. Merge them with {format_flag('class_map')}, or choose another "
            f"{format_flag('class_field')}."
        )
    ordered = [merged[name] for name in index_classes(merged)[1]]
    is_numbered = len({label.value for label in ordered} - {None}) == len(ordered)
    is_numbered &= not rules.has_instances
    background_names = (BACKGROUND, rules.class_map.get(BACKGROUND, BACKGROUND))
    ordered.sort(
        key=lambda label: (label.value or 0) if is_numbered else label.name not in background_names
    )
    classes = tuple(label.identifier for label in ordered if label.identifier is not None)
    colours = tuple(label.colour or _generate_colour(i) for i, label in enumerate(ordered))
    return Legend(
        classes if len(set(map(type, classes))) == 1 else tuple(map(str, classes)),
        tuple(label.value for label in ordered if label.value is not None) if is_numbered else None,
        colours if any(label.colour for label in ordered) else None,
        rules.ignore,
        tuple(rules.class_map.items()),
        rules.has_instances,
    )


def _generate_colour(index: int) -> Colour:
    """Return a colour for a class that has none, in a legend whose other classes have one."""
    red, green, blue = colorsys.hsv_to_rgb((0.55 + index * _HUE_STEP) % 1, 0.5, 200)
    return round(red), round(green), round(blue)


def _find_class_index(legend: Legend, label: Label, file_name: str) -> int:
    """Match by the first of name, colour and value that both ``legend`` and ``label`` have."""
    names = [str(name) for name in legend.classes]
    has_fixed_index = label.name == BACKGROUND or (label.name == OBJECT and len(names) == 2)
    if legend.has_instances and has_fixed_index and label.name not in names:
        return int(label.name == OBJECT)
    key: object = str(label.identifier)
    legend_keys: Sequence[object] = names
    if label.name is None or not isinstance(legend.classes[0], str) or is_colour_legend(legend):
        if label.colour and legend.colours:
            key, legend_keys = label.colour, list(map(tuple, legend.colours))
        elif label.value is not None and legend.values:
            key, legend_keys = label.value, legend.values
    if key not in legend_keys:
        ignore_option = select_wording(
            f"--ignore '{label.identifier}'", format_option("ignore", [label.identifier])
        )
        raise ValueError(
            f"{file_name} has the class {label.identifier}, which the model does not know. Its "
            f"classes are {format_labels(map(Label, names))}. Rename it with "
            f"{format_flag('class_map')}, or exclude it with {ignore_option}."
        )
    return legend_keys.index(key)


def is_colour_legend(legend: Legend) -> bool:
    """Return whether the classes of ``legend`` are identified only by their colours."""
    return list(legend.classes) == [format_colour(colour) for colour in legend.colours or ()]
