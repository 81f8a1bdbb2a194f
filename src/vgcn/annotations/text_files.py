"""Parse the text files that hold annotations, and report any malformed content as one error."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from vgcn.io.errors import UnreadableFileError, UnsupportedImageError

MAX_FILE_BYTES = 2**31  # COCO's largest file of objects has under 2**29.
MAX_CLASS_TABLE_BYTES = 2**22
MAX_CAUSE_LENGTH = 300  # In characters. An exception can quote any amount of the file.

type JSONObject = dict[str, Any]


@contextmanager
def translate_parse_errors(
    path: str | Path, content: str, fix: str = "Export them again."
) -> Iterator[None]:
    """Convert the exceptions that malformed data causes to an `UnreadableFileError`.

    Args:
        path: The file that is parsed.
        content: What the file holds, such as "shapes".
        fix: The last sentence of the message.
    """
    try:
        with np.errstate(all="ignore"):  # A NaN or an overflow is reported as an error.
            yield
    except UnreadableFileError, OSError:
        raise
    except UnsupportedImageError as error:
        raise UnreadableFileError(f"Cannot read the {content} in {path}: {error}") from error
    except UnicodeDecodeError as error:
        raise UnreadableFileError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except Exception as error:  # The JSON, XML, YAML, ZIP and GEOS parsers share no base class.
        cause = " ".join(str(error).split())[:MAX_CAUSE_LENGTH]
        if isinstance(error, KeyError):
            cause = f"it lacks the key {cause}"
        elif isinstance(error, RecursionError):
            cause = "it is nested too deeply"
        raise UnreadableFileError(
            f"Cannot read the {content} in {path} ({cause}). {fix}"
        ) from error


def check_file_size(size: int, max_bytes: int = MAX_FILE_BYTES) -> None:
    if size > max_bytes:
        raise ValueError(f"it has {size:,} bytes, and the limit is {max_bytes:,}")


def read_text(path: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
    check_file_size(path.stat().st_size, max_bytes)
    return path.read_text(encoding="utf-8-sig")


def read_json(path: Path) -> JSONObject:
    return json.loads(path.read_bytes())
