"""Serve the annotation app on the loopback interface."""

import ctypes
import errno
import gc
import logging
import platform
import socket
import sys
import webbrowser
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from pathlib import Path
from threading import Thread

from filelock import FileLock, Timeout
from waitress.server import create_server

from vgcn._gc import disable_gc
from vgcn.interactive.security import MAX_REQUEST_BYTES, AccessGuard
from vgcn.interactive.segmenter import InteractiveSegmenter
from vgcn.interactive.web_app import create_app

HOST = "127.0.0.1"
# A restart must reuse its port, because the browser stores unsent edits by origin.
DEFAULT_PORTS = range(8426, 8476)
LOCK_FILE = ".vgcn-server-lock"
THREAD_COUNT = 8
MAX_HEADER_BYTES = 2**16
MAX_BUFFER_BYTES = 2**26  # Waitress spills larger bodies to disk, which may be full.
M_ARENA_MAX = -8  # The parameter of glibc's `mallopt`.
SWITCH_INTERVAL_SECONDS = 0.001  # How long a request waits for a background thread's GIL.


def bind_socket(port: int | None) -> socket.socket:
    """Listen on ``port``, on any port if it is 0, or by default on the first free default port."""
    for candidate in DEFAULT_PORTS if port is None else [port]:
        try:
            return socket.create_server((HOST, candidate))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise ValueError(f"Port {candidate} is in use. Choose another with --port.")


def lock_project(directory: Path) -> AbstractContextManager[object]:
    """Exclude other servers from ``directory``, if it exists. The lock is reentrant."""
    if not directory.is_dir():
        return nullcontext()
    try:
        return FileLock(directory / LOCK_FILE, is_singleton=True).acquire(blocking=False)
    except Timeout:
        raise ValueError(
            f"Another vgcn annotate has {directory} open. Use its URL, or stop it first."
        ) from None


def _import_engine() -> None:
    with disable_gc():
        import_module("vgcn.interactive.engine")
        gc.freeze()  # A full collection of the libraries' objects would delay a stroke.
    import torch

    # Idle PyTorch threads spin, and the browser needs cores at the same time.
    torch.set_num_threads(max(torch.get_num_threads() // 2, 1))


def run_server(
    editor: InteractiveSegmenter,
    project_directory: Path,
    listener: socket.socket,
    *,
    open_browser: bool,
) -> None:
    """Print the app's URL, and serve it until the process is interrupted."""
    guard = AccessGuard()
    sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
    if platform.libc_ver()[0] == "glibc":  # Otherwise each thread retains its own freed memory.
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    server = create_server(
        create_app(editor, project_directory, guard, _import_engine),
        sockets=[listener],
        threads=THREAD_COUNT,
        max_request_body_size=MAX_REQUEST_BYTES,
        max_request_header_size=MAX_HEADER_BYTES,
        inbuf_overflow=MAX_BUFFER_BYTES,
        outbuf_overflow=MAX_BUFFER_BYTES,
    )
    url = f"http://{HOST}:{listener.getsockname()[1]}/?token="
    print(f"Open {url}{guard.token}")
    print(f"Strokes are saved in {project_directory} as you draw. Ctrl-C stops.", flush=True)
    if open_browser:  # A text-mode browser would block until it exits.
        Thread(target=webbrowser.open, args=(url + guard.launch_token,), daemon=True).start()
    server.run()
