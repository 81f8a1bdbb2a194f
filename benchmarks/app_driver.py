"""Start `vgcn annotate` and drive its page in Chromium, for a benchmark and the browser test."""

import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

CHROMIUM_PATH = shutil.which("chromium") or shutil.which("google-chrome")
TIMEOUT_MS = 120_000  # The first map may compile kernels.


@contextmanager
def start_server(*arguments):
    """Run a command of vgcn with --no-browser, and yield its process and its URL."""
    command = [sys.executable, "-m", "vgcn", *map(str, arguments), "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, re.search(r"http://\S+", process.stdout.readline())[0]
        finally:
            process.kill()


@contextmanager
def open_browser(width=1280, height=800):
    """Yield a context of headless Chromium whose pages have the given size."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=["--disable-gpu"])
        context = browser.new_context(viewport={"width": width, "height": height})
        context.set_default_timeout(TIMEOUT_MS)
        yield context
        browser.close()


def open_page(context, url):
    """Return a new page once its image is drawn and accepts strokes."""
    page = context.new_page()
    page.goto(url)
    page.wait_for_selector("body.drawable")
    return page


def draw_stroke(page, *points):
    """Drag the mouse through ``points``, which are (x, y) offsets from the viewer's centre."""
    box = page.locator("#viewer").bounding_box()
    for index, (x, y) in enumerate(points):
        position = box["x"] + box["width"] / 2 + x, box["y"] + box["height"] / 2 + y
        page.mouse.move(*position, steps=4 if index else 1)
        if not index:
            page.mouse.down()
    page.mouse.up()


def wait_for_map(page, edit_count):
    """Wait for the complete map that follows ``edit_count`` edits since the server started."""
    selector = f'.prediction[data-version="{edit_count}"][data-complete="true"]'
    page.wait_for_selector(selector, state="attached")
