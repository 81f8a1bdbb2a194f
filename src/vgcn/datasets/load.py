"""The entry point for loading a dataset in any supported layout."""

from pathlib import Path

from vgcn.datasets.arrays import read_array_directory
from vgcn.datasets.builtin import DATASET_NAMES, load_builtin_dataset
from vgcn.datasets.layouts import read_image_directory
from vgcn.datasets.samples import Dataset
from vgcn.datasets.tables import TABLE_SUFFIXES, read_csv


def load_dataset(source: str | Path, *, group: str | None = None) -> Dataset:
    """Load a dataset of labelled images. Image files are listed, but not decoded.

    Args:
        source: A directory with one subdirectory per class, a CSV file of images and labels, a
            directory that contains such a file, a directory of IDX or npz files, or a built-in
            name: ``"digits"``, ``"mnist"``, ``"fashion-mnist"``, ``"cifar10"`` or ``"cifar100"``.
            An existing path takes precedence over a name.
        group: The CSV column, or the regular expression on file names, that defines each image's
            group. By default, groups come from a column named group, patient or slide, or from
            the subdirectories of the class directories.

    Returns:
        The images and labels, with the splits and groups if ``source`` defines them.

    Raises:
        ValueError: If ``source`` is missing, unreadable or ambiguous, if its download fails, or
            if ``group`` does not apply to it.

    Examples:
        >>> from pathlib import Path
        >>> from PIL import Image
        >>> import vgcn
        >>> for name in ("cat", "dog"):
        ...     Path("pets", name).mkdir(parents=True)
        ...     Image.new("RGB", (8, 8)).save(f"pets/{name}/0.png")
        >>> dataset = vgcn.load_dataset("pets")
        >>> dataset.classes, dataset.y.tolist()
        (('cat', 'dog'), [0, 1])
    """
    path = Path(source).expanduser()
    try:
        dataset = _load_from_path(path, group) if path.exists() else _load_by_name(str(source))
    except OSError as error:
        raise ValueError(
            f"Cannot open {error.filename or source}: {error.strerror}. "
            "Check the path and its permissions."
        ) from error
    if group is not None and dataset.groups is None:
        raise ValueError(
            f"{source} has no file names or columns to match the group {group!r}. Omit the group."
        )
    return dataset


def _load_from_path(path: Path, group: str | None) -> Dataset:
    if path.is_dir():
        return read_array_directory(path) or read_image_directory(path, group)
    if path.suffix.lower() in TABLE_SUFFIXES:
        return read_csv(path, group)
    raise ValueError(
        f"{path} is not a dataset. Pass a directory of classes, IDX files or npz files, or a CSV "
        "file of paths and labels."
    )


def _load_by_name(name: str) -> Dataset:
    if name.lower() not in DATASET_NAMES:
        raise ValueError(
            f"{name} does not exist. Pass a directory, a CSV file or one of "
            f"{', '.join(DATASET_NAMES)}."
        )
    return load_builtin_dataset(name.lower())
