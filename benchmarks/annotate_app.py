"""The latencies of `vgcn annotate` in Chromium, on a photo and on a 40,000x40,000 slide."""

import re
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import vgcn
from benchmarks.app_driver import draw_stroke, open_browser, open_page, start_server, wait_for_map
from benchmarks.common import format_duration, parse_arguments, print_header, print_row
from benchmarks.slides import TILE_SIDE, write_slide
from vgcn.interactive.object_counts import count_objects
from vgcn.tiling import Box

VIEW_SIZE = 1280, 800
PANEL_SIZE = 272, 77  # What the page's panels take from the window.
SLIDE_SIDE = 40_000
SLIDE_STROKE_COUNT = 500
CLASS_NAMES = "dark", "medium", "light"
TIMED_STROKE_COUNT = 40
STROKE_LENGTH = 40  # Pixels.
STROKE_INTERVAL_MS = 500
FIRST_MAP_TIMEOUT_MS = 1_800_000

# Resolves to the milliseconds from the next pointerup event until the frame with the complete map
# of the given edit is painted. A timer set in requestAnimationFrame fires after that frame.
START_TIMER_SCRIPT = """editCount => {
  const canvas = document.querySelector(".prediction");
  const start = new Promise((resolve) =>
    addEventListener("pointerup", (event) => resolve(event.timeStamp), { once: true }));
  const stop = new Promise((resolve) => {
    const observer = new MutationObserver(() => {
      if (canvas.dataset.version !== `${editCount}` || canvas.dataset.complete !== "true") return;
      observer.disconnect();
      requestAnimationFrame(() => setTimeout(() => resolve(performance.now())));
    });
    observer.observe(canvas, { attributes: true });
  });
  window.latency = Promise.all([start, stop]).then(([a, b]) => b - a);
}"""


def make_label_map(image):
    """Return a class for each pixel: the tercile of its smoothed brightness."""
    grey = Image.fromarray(image).convert("L")
    smoothed = np.array(grey.reduce(32).resize(grey.size, Image.Resampling.BILINEAR))
    return np.digitize(smoothed, np.quantile(smoothed, (1 / 3, 2 / 3)), right=True)


def create_project(image_path, directory, label_map, stroke_count, rng):
    """Scatter strokes over the image, which repeats ``label_map``, and return its size."""
    with vgcn.InteractiveSegmenter([image_path], directory) as editor:
        size = np.array(editor.image_infos[0].full_shape[::-1])
        for name in CLASS_NAMES:
            editor.add_class(name)
        for x, y in rng.integers(0, size - STROKE_LENGTH, (stroke_count, 2)):
            name = CLASS_NAMES[get_label(label_map, x, y)]
            editor.add_stroke([(x, y), (x + STROKE_LENGTH, y)], name, width=8)
    return size


def get_label(label_map, x, y):
    return label_map[y % label_map.shape[0], x % label_map.shape[1]]


def measure_session(context, title, image_path, label_map, stroke_count):
    rng, directory = np.random.default_rng(0), image_path.with_suffix(".project")
    size = create_project(image_path, directory, label_map, stroke_count, rng)
    command = "annotate", "-o", directory, "--port", 0
    with start_server(*command) as (_, url):  # Warms the caches of the system and the browser.
        open_page(context, url).close()
    start = time.perf_counter()
    with start_server(*command) as (process, url):
        page = open_page(context, url)
        startup_seconds = time.perf_counter() - start
        assert page.locator("#viewer").bounding_box()["width"] == VIEW_SIZE[0]
        assert abs(page.locator("#viewer").bounding_box()["height"] - VIEW_SIZE[1]) < 2
        page.keyboard.press("0")  # Full resolution.
        page.set_default_timeout(FIRST_MAP_TIMEOUT_MS)
        wait_for_map(page, 0)
        first_map_seconds = time.perf_counter() - start
        latencies = []
        offsets = rng.integers((-550, -300), (450, 240), (TIMED_STROKE_COUNT, 2)).tolist()
        for edit_count, (x, y) in enumerate(offsets, 1):
            page.wait_for_timeout(STROKE_INTERVAL_MS)
            page.keyboard.press(str(1 + get_label(label_map, *(size // 2 + (x, y)))))
            page.evaluate(START_TIMER_SCRIPT, edit_count)
            draw_stroke(page, (x, y), (x + STROKE_LENGTH, y))
            wait_for_map(page, edit_count)
            latencies.append(page.evaluate("window.latency") / 1000)
        status = Path(f"/proc/{process.pid}/status").read_text()
        page.close()
    durations = *np.percentile(latencies, (50, 95)), startup_seconds, first_map_seconds
    peak_kibibytes = int(re.search(r"VmHWM:\s*(\d+)", status)[1])
    print_row(title, *map(format_duration, durations), f"{peak_kibibytes / 2**20:.2f} GiB")


def main():
    image = np.array(Image.open(*parse_arguments(__doc__, image="a large RGB image")))
    image = image[: len(image) // TILE_SIDE * TILE_SIDE, : image.shape[1] // TILE_SIDE * TILE_SIDE]
    print_header(
        "Image",
        "Stroke to map, median",
        "95th percentile",
        "Command to drawable image",
        "Command to complete map",
        "Server's peak memory",
    )
    window_size = np.add(VIEW_SIZE, PANEL_SIZE).tolist()
    with tempfile.TemporaryDirectory() as directory, open_browser(*window_size) as context:
        left, top = (np.subtract(image.shape[1::-1], VIEW_SIZE) // 2).tolist()
        crop = image[top : top + VIEW_SIZE[1], left : left + VIEW_SIZE[0]]
        with vgcn.InteractiveSegmenter([crop], backbone="none") as editor:  # Compiles the kernels.
            for index, name in enumerate(CLASS_NAMES):
                editor.add_stroke([(100 * index + 50, 50)], name)
            count_objects(editor.predict_window(), Box.from_shape(crop.shape), crop.shape[:2])
        Image.fromarray(crop).save(path := Path(directory) / "photo.png")
        measure_session(context, "1280x800, 6 strokes", path, make_label_map(crop), 6)
        write_slide(path := Path(directory) / "slide.tif", image, SLIDE_SIDE)
        title = f"{SLIDE_SIDE:,}x{SLIDE_SIDE:,}, {SLIDE_STROKE_COUNT} strokes"
        measure_session(context, title, path, make_label_map(image), SLIDE_STROKE_COUNT)


if __name__ == "__main__":
    main()
