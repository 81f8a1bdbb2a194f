"""Downloading a model's files from the Hugging Face Hub."""

import errno
import logging
import sys
import time
from contextlib import nullcontext, suppress
from fnmatch import fnmatch
from http import HTTPStatus
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import disable_progress_bars

from vgcn.backbones.processor import check_dependencies
from vgcn.io.errors import get_first_sentence

CONNECT_TIMEOUT_SECONDS = 3  # Short, so that training starts quickly without a network.
MAX_TIMEOUT_SECONDS = 86_400  # poll() raises OverflowError above 2**31 milliseconds.
RETRY_DELAY_SECONDS = 1
WRITE_ERRNOS = {errno.EACCES, errno.EDQUOT, errno.ENOSPC, errno.ENOTDIR, errno.EPERM, errno.EROFS}


class DownloadError(ValueError):
    """A download failed. The message is a clause with the cause, and then the fix."""


def find_local_snapshot(name: str, revision: str | None, patterns: list[str]) -> Path | None:
    """Return the snapshot directory in the Hub's cache, which may lack files, or None."""
    with suppress(OSError, ValueError):
        return Path(
            hub.snapshot_download(
                name, revision=revision, allow_patterns=patterns, local_files_only=True
            )
        )
    return None


def download_snapshot(name: str, revision: str | None, patterns: list[str]) -> Path:
    """Download the files that match ``patterns``, with one retry, or raise `DownloadError`.

    Return the snapshot directory, whose name is the commit hash.
    """
    # These come from environment variables, where a huge value is meant as "no timeout".
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT_SECONDS)
    is_last_attempt = False
    while True:
        try:
            with nullcontext() if sys.stderr.isatty() else disable_progress_bars():
                return _download_files(name, revision, patterns)
        except Exception as error:  # huggingface_hub propagates the errors of its HTTP library.
            if type(error) in (ValueError, DownloadError):
                raise
            permanent_cause = _describe_permanent_error(error, name)
            if permanent_cause or is_last_attempt:
                raise DownloadError(permanent_cause or _describe_transient_error(error)) from error
        is_last_attempt = True
        time.sleep(RETRY_DELAY_SECONDS)


def _download_files(name: str, revision: str | None, patterns: list[str]) -> Path:
    timeouts = CONNECT_TIMEOUT_SECONDS, constants.HF_HUB_ETAG_TIMEOUT
    info = hub.model_info(name, revision=revision, timeout=timeouts)  # type: ignore[arg-type]
    filenames = [
        file.rfilename
        for file in info.siblings or ()
        if any(fnmatch(file.rfilename, pattern) for pattern in patterns)
    ]
    if "config.json" not in filenames or not any(f.endswith(".safetensors") for f in filenames):
        raise DownloadError(
            "its Hugging Face repository lacks config.json or model.safetensors. Choose a model "
            "that has both."
        )
    urls = [hub.hf_hub_url(name, filename, revision=info.sha) for filename in filenames]
    size = sum(hub.get_hf_file_metadata(url, timeout=timeouts[1]).size or 0 for url in urls)
    config_path = hub.hf_hub_download(name, "config.json", revision=revision)
    check_dependencies(Path(config_path).parent, name)
    logging.getLogger("vgcn").warning(
        "Downloading the backbone %s (%.0f MB) from Hugging Face. Later runs reuse it.",
        name,
        size / 1e6,
    )
    # `snapshot_download` would return an incomplete snapshot if it lost the connection.
    paths = [hub.hf_hub_download(name, filename, revision=info.sha) for filename in filenames]
    return Path(paths[filenames.index("config.json")]).parent


def _describe_permanent_error(error: Exception, name: str) -> str | None:
    """Return the cause and the fix of an error that a retry cannot resolve, or else None."""
    match error:
        case errors.OfflineModeIsEnabled():
            return (
                "Hugging Face is unreachable because HF_HUB_OFFLINE is set. Unset it, or give a "
                "directory that holds the model and its image processor."
            )
        case errors.GatedRepoError():
            return (
                f"its repository is gated. Request access at {constants.ENDPOINT}/{name}, and then "
                "run: hf auth login"
            )
        case errors.RevisionNotFoundError():
            return "its repository no longer has the revision of these graphs. Build them again."
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return (
                "Hugging Face has no such model. Check the name. For a private model, run: hf auth "
                "login"
            )
        case OSError() if error.errno in WRITE_ERRNOS:
            return (
                f"the cache {constants.HF_HUB_CACHE} is not writable ({error.strerror}). Set "
                "HF_HUB_CACHE to a writable directory."
            )
    return None


def _describe_transient_error(error: Exception) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__  # The error of the request.
    if not isinstance(error, errors.HfHubHTTPError):
        return (
            f"Hugging Face is unreachable ({get_first_sentence(error) or type(error).__name__}). "
            "Check the network, or give a directory that holds the model and its image processor."
        )
    if error.response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
        return "Hugging Face is rate-limiting requests. Try again later, or run: hf auth login"
    return (
        f"Hugging Face returned HTTP status {error.response.status_code}. Check your access token "
        "and proxy, or try again later."
    )
