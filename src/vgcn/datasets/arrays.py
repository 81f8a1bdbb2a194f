"""Datasets stored as arrays: IDX files, npz files and CIFAR's binary archives."""

import gzip
import math
import re
import shutil
import struct
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from vgcn.datasets.samples import (
    SPLIT_NAMES,
    TEST,
    TRAIN,
    Dataset,
    as_splits,
    index_classes,
    normalize_unicode,
)
from vgcn.io.images import as_images
from vgcn.storage import mapped

_IDX_SPLITS = SPLIT_NAMES | {"t10k": TEST}
_IDX_NAME_PATTERN = re.compile(
    rf"(?:[^.].*[-_])?({'|'.join(_IDX_SPLITS)})[-_](images|labels)[-_.]idx\d[-_.]ubyte(?:\.gz)?"
)
_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_CIFAR_IMAGE_BYTES = 3 * 32 * 32


class _SplitArrays(NamedTuple):
    """The NxHxWxC images and N labels of one split."""

    file: Path
    split: int
    images: np.ndarray
    labels: np.ndarray


def read_array_directory(directory: Path) -> Dataset | None:
    """Read a directory of npz or IDX files, or return None if it contains neither."""
    parts = _read_npz_splits(directory) or _read_idx_splits(directory)
    return _concatenate_splits(parts, read_classes(directory / "classes.txt")) if parts else None


def read_idx_directory(directory: Path, classes: Sequence[str]) -> Dataset:
    """Read a directory of IDX files whose labels are indices into ``classes``."""
    return _concatenate_splits(_read_idx_splits(directory), classes)


def read_cifar(archive: Path) -> Dataset:
    """Read the binary archive of CIFAR-10, or of CIFAR-100 with its fine labels."""
    with tarfile.open(archive) as tar:
        files = {
            Path(member.name).name: stream.read()
            for member in tar
            if (stream := tar.extractfile(member))
        }
    # A record has a label (after a coarse label in CIFAR-100), then three colour planes.
    is_cifar100 = "fine_label_names.txt" in files
    class_file_name, label_bytes = (
        ("fine_label_names.txt", 2) if is_cifar100 else ("batches.meta.txt", 1)
    )
    parts = []
    for name in sorted(name for name in files if name.endswith(".bin")):
        records = np.frombuffer(files[name], np.uint8).reshape(-1, label_bytes + _CIFAR_IMAGE_BYTES)
        images = records[:, label_bytes:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        split = TEST if name.startswith("test") else TRAIN
        parts.append(_SplitArrays(archive, split, images, records[:, label_bytes - 1]))
    return _concatenate_splits(parts, files[class_file_name].decode().split())


def _read_npz_splits(directory: Path) -> list[_SplitArrays]:
    files = {directory / f"{name}.npz": split for name, split in SPLIT_NAMES.items()}
    return [
        _validate_split(file, split, *_read_npz(file))
        for file, split in files.items()
        if file.exists()
    ]


def _read_npz(file: Path) -> tuple[np.ndarray, np.ndarray]:
    try:
        with file.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as arrays:
            assert arrays.zip is not None
            if arrays.zip.getinfo("images.npy").file_size > mapped.MAX_IN_MEMORY_BYTES // 4:
                return _map_npy_member(arrays.zip.open("images.npy")), arrays["labels"]
            return arrays["images"], arrays["labels"]
    except (KeyError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(
            f"Cannot read {file} ({error}). Write it with numpy.savez(file, images=..., "
            "labels=...), from arrays that contain no Python objects."
        ) from error


def _map_npy_member(member: IO[bytes]) -> np.ndarray:
    """Extract an npy archive member to a temporary file, and return it memory-mapped."""
    with member, tempfile.TemporaryFile() as file:
        shutil.copyfileobj(member, file)
        file.seek(0)
        is_version_1 = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, is_fortran_order, dtype = read_header(file)
        if dtype.hasobject:
            raise ValueError("it contains Python objects")
        data = mapped.map_file(file, writeable=False)[file.tell() :]
    return data.view(dtype).reshape(shape, order="F" if is_fortran_order else "C")


def _read_idx_splits(directory: Path) -> list[_SplitArrays]:
    files: dict[tuple[int, str], Path] = {}
    for file in sorted(directory.iterdir()):
        if (match := _IDX_NAME_PATTERN.fullmatch(file.name.lower())) and file.is_file():
            first_file = files.setdefault((_IDX_SPLITS[match[1]], match[2]), file)
            if first_file.name != file.name.removesuffix(".gz") and first_file != file:
                raise ValueError(
                    f"{first_file} and {file} contain the same split. Remove one of them."
                )
    for (split, kind), file in files.items():
        other_kind = "labels" if kind == "images" else "images"
        if (split, other_kind) not in files:
            raise ValueError(
                f"{file} has no IDX file of {other_kind} in the same directory. Add that file."
            )
    return [
        _validate_split(file, split, _read_idx(file), _read_idx(files[split, "labels"]))
        for (split, kind), file in files.items()
        if kind == "images"
    ]


def _read_idx(file: Path) -> np.ndarray:
    """Read an IDX file: two zero bytes, a dtype code, a rank, the big-endian shape, the values."""
    try:
        data = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        magic, dtype_code, rank = struct.unpack_from(">HBB", data)
        if magic or dtype_code not in _IDX_DTYPES:
            raise ValueError("it has no valid IDX header")
        shape = struct.unpack_from(f">{rank}I", data, 4)
        values = np.frombuffer(data, _IDX_DTYPES[dtype_code], offset=4 + 4 * rank)
        if values.size != math.prod(shape):
            raise ValueError(f"it has {values.size:,} values, not {math.prod(shape):,}")
    except (ValueError, EOFError, gzip.BadGzipFile, struct.error, zlib.error) as error:
        raise ValueError(
            f"{file} is damaged or truncated ({error}). Replace it with a complete copy."
        ) from error
    return values.reshape(shape)


def read_classes(file: Path) -> list[str] | None:
    """Return the class names in ``file``, one per line, or None if it does not exist."""
    if not file.exists():
        return None
    try:
        lines = file.read_text(encoding="utf-8-sig").strip().splitlines()
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error
    classes = [normalize_unicode(line.strip()) for line in lines]
    if not classes or "" in classes or len(set(classes)) < len(classes):
        raise ValueError(f"{file} has a blank or repeated name. List one class per line.")
    return classes


def _validate_split(file: Path, split: int, images: np.ndarray, labels: np.ndarray) -> _SplitArrays:
    """Validate one split, and convert its arrays to NxHxWxC images and N labels."""
    is_channels_last = images.ndim == 4 and images.shape[1] == images.shape[2]
    try:
        images = np.asarray(as_images(images, -1 if is_channels_last else None))
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from error
    if labels.shape not in ((len(images),), (len(images), 1)):
        raise ValueError(
            f"{file} has {len(images)} images, but their labels have shape {labels.shape}. "
            "Provide one label per image."
        )
    if labels.dtype.kind == "f":
        if not (np.isfinite(labels) & (labels == labels.round())).all():
            raise ValueError(f"{file} has NaN or fractional labels. Use integers or strings.")
        labels = labels.astype(np.int64)
    return _SplitArrays(file, split, images, labels.ravel())


def _concatenate_splits(parts: list[_SplitArrays], classes: Sequence[str] | None) -> Dataset:
    """Return one dataset, training images first. Labels are indices into ``classes``, if given."""
    parts = sorted(parts, key=lambda part: part.split)
    for part in parts:
        if _describe_image_format(part) != _describe_image_format(parts[0]):
            raise ValueError(
                f"{part.file} contains {_describe_image_format(part)} images, but "
                f"{parts[0].file} contains {_describe_image_format(parts[0])}. "
                "Save all splits with the same image shape and dtype."
            )
        if classes is not None and not np.isin(part.labels, range(len(classes))).all():
            raise ValueError(
                f"The labels of {part.file} are not all from 0 to {len(classes) - 1}, the indices "
                "of the names in classes.txt. Correct or remove classes.txt."
            )
    labels = np.concatenate([part.labels for part in parts])
    if classes is None:
        labels, classes = index_classes(labels.astype(str).tolist())
    images = mapped.concatenate([part.images for part in parts])
    splits = np.repeat([part.split for part in parts], [len(part.labels) for part in parts])
    return Dataset(
        images, y=labels.astype(np.int64), classes=tuple(classes), splits=as_splits(splits)
    )


def _describe_image_format(part: _SplitArrays) -> str:
    return f"{'x'.join(map(str, part.images.shape[1:]))} {part.images.dtype}"
