"""Downloading of the built-in datasets into the user's cache directory."""

import os
import sys
from pathlib import Path

# In pooch's format: file, SHA-256, URL.
REGISTRY_PATH = Path(__file__).with_name("registry.txt")


def get_cache_directory() -> Path:
    """Return ``$VGCN_DATA``, or else the platform's cache directory for vgcn."""
    import pooch

    return Path(os.environ.get("VGCN_DATA") or pooch.os_cache("vgcn")).expanduser()


def download_dataset(name: str) -> list[Path]:
    """Download the missing or corrupt files of the dataset ``name``, and return all its paths."""
    import pooch

    downloader = pooch.create(get_cache_directory(), "")
    is_terminal = sys.stderr.isatty()
    downloader.load_registry(REGISTRY_PATH)
    files = [file for file in downloader.registry if file.startswith(f"{name}/")]
    logger = pooch.get_logger()
    was_disabled, logger.disabled = logger.disabled, not is_terminal
    try:
        return [Path(downloader.fetch(file, progressbar=is_terminal)) for file in files]
    except (OSError, ValueError) as error:
        urls = "".join(f"\n  {downloader.get_url(file)}" for file in files)
        raise ValueError(
            f"Cannot download {name}: {_describe_download_error(error)}. Try again, or download "
            f"these files manually into {get_cache_directory() / name} (VGCN_DATA sets its parent "
            f"directory):{urls}"
        ) from error
    finally:
        logger.disabled = was_disabled


def _describe_download_error(error: OSError | ValueError) -> str:
    if not isinstance(error, OSError):
        return "a downloaded file has the wrong checksum"
    # The errors of HTTP requests are OSErrors without a `strerror`.
    return error.strerror or "the server is unreachable or did not send a file"
