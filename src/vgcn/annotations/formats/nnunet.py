"""The classes of an nnU-Net dataset, which its ``dataset.json`` declares."""

from pathlib import Path

from vgcn.annotations.class_tables import ClassTable
from vgcn.annotations.labels import Label
from vgcn.annotations.text_files import read_json, translate_parse_errors


def read_nnunet_classes(root: Path) -> ClassTable | None:
    """Return None without the file, or if it defines regions, which are unions of values."""
    if not (file := root / "dataset.json").is_file():
        return None
    with translate_parse_errors(file, "classes", "List them as nnU-Net does, under labels."):
        entries = read_json(file)["labels"].items()
        if any(isinstance(value, list) for _, value in entries):
            return None
        if all(key.isdecimal() for key, _ in entries):  # Version 1 maps values to names.
            entries = [(name, value) for value, name in entries]
        rows = (Label(Label.from_name(name).name, int(value)) for name, value in entries)
        return ClassTable(str(file), tuple(rows))
