"""One session of `vgcn annotate` in real Chromium."""

import json
from io import BytesIO
from urllib.parse import urlsplit

import numpy as np
import pytest
import shapely
from PIL import Image, ImageOps
from playwright.sync_api import expect

from benchmarks.app_driver import (
    CHROMIUM_PATH,
    draw_stroke,
    open_browser,
    open_page,
    start_server,
    wait_for_map,
)

pytestmark = pytest.mark.skipif(not CHROMIUM_PATH, reason="Chromium is not on PATH.")
expect.set_options(timeout=30_000)
MARKUP_NAME = "<img src=x>"


def list_saved_classes(project, stem="photo"):
    features = json.loads((project / f"annotations/{stem}.geojson").read_text())["features"]
    return [feature["properties"]["classification"]["name"] for feature in features]


def read_screen_colours(page, *offsets):
    """Return the RGB colours at (x, y) offsets from the viewer's centre."""
    pixels = np.array(Image.open(BytesIO(page.locator("#viewer").screenshot())).convert("RGB"), int)
    return [pixels[pixels.shape[0] // 2 + y, pixels.shape[1] // 2 + x] for x, y in offsets]


def draw_with_pen(session, *points):
    """Drag a pen through ``points``, which are (x, y) in the page, while a palm slides on it."""
    types = ["mousePressed", *["mouseMoved"] * (len(points) - 1), "mouseReleased"]
    for event_type, (x, y) in zip(types, [*points, points[-1]], strict=True):
        event = {"type": event_type, "x": x, "y": y, "pointerType": "pen", "button": "left"}
        session.send("Input.dispatchMouseEvent", event | {"buttons": int(event_type != types[-1])})
        if event_type == types[0]:
            drag_fingers(session, [(900, 500)], [(950, 550)])


def drag_fingers(session, *frames):
    """Touch the page at each list of (x, y) in ``frames`` in turn, and then lift all fingers."""
    types = ["touchStart", *["touchMove"] * (len(frames) - 1), "touchEnd"]
    for event_type, frame in zip(types, [*frames, []], strict=True):
        points = [{"x": x, "y": y} for x, y in frame]
        session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})


def check_pen_and_touch_on_second_image(page, project):
    page.get_by_role("button", name="mirrored.png").click()
    expect(page.get_by_role("button", name="mirrored.png")).to_have_attribute(
        "aria-current", "true"
    )
    page.wait_for_function("() => document.querySelector('.prediction').width === 90")
    np.testing.assert_allclose(read_screen_colours(page, (-20, 200)), [(255, 92, 77)], atol=2)
    session = page.context.new_cdp_session(page)
    draw_with_pen(session, (500, 300), (500, 350))
    drag_fingers(session, [(550, 300)], [(550, 350)])
    scale = page.locator("#scale-bar").get_attribute("style")
    drag_fingers(session, [(600, 400), (700, 400)])
    drag_fingers(session, *([(600 - d, 400), (700 + d, 400)] for d in (0, 10, 20, 30)))
    expect(page.locator("#scale-bar")).not_to_have_attribute("style", scale)
    expect(page.locator("#save-state")).to_contain_text("Saved")
    assert list_saved_classes(project, "mirrored") == ["Class 2"] * 2
    strokes = shapely.from_geojson((project / "annotations/mirrored.geojson").read_text())
    pen_stroke, finger_stroke = shapely.get_parts(strokes)
    assert pen_stroke.area == pytest.approx(finger_stroke.area, rel=0.1)
    page.keyboard.press("Control+z")
    page.keyboard.press("Control+z")
    wait_for_map(page, 7)
    page.get_by_role("button", name="photo.png").click()
    page.wait_for_function("() => document.querySelector('.prediction').width === 96")


def test_map_follows_strokes_and_no_stroke_is_lost(tmp_path):
    project, errors = tmp_path / "project", []
    image = Image.new("RGB", (96, 64), (220, 220, 220))
    image.paste((30, 30, 30), (0, 0, 48, 64))
    image.save(tmp_path / "photo.png")
    ImageOps.mirror(image).crop((3, 0, 93, 64)).save(tmp_path / "mirrored.png")
    paths = tmp_path / "photo.png", tmp_path / "mirrored.png"
    with open_browser() as context:
        context.on("weberror", lambda event: errors.append(event.error))
        context.on("dialog", lambda dialog: dialog.accept())
        with start_server("annotate", *paths, "-o", project, "--port", 0) as (_, url):
            page = open_page(context, url)
            page.get_by_label("Class name").first.fill(MARKUP_NAME)
            page.keyboard.press("Enter")
            expect(page.locator("#hint")).to_contain_text(MARKUP_NAME)
            draw_stroke(page, (-300, -100), (-300, 100))
            page.keyboard.press("2")
            draw_stroke(page, (300, -100), (300, 100))
            wait_for_map(page, 3)
            assert list_saved_classes(project) == [MARKUP_NAME, "Class 2"]
            page.locator("#opacity").fill("1")
            colours = read_screen_colours(page, (-20, 200), (20, 200))
            np.testing.assert_allclose(colours, [(61, 155, 255), (255, 92, 77)], atol=2)
            expect(page.locator("#classes output").first).to_contain_text("1 object")
            check_pen_and_touch_on_second_image(page, project)
            page.keyboard.press("h")
            np.testing.assert_allclose(read_screen_colours(page, (-20, 200)), 30, atol=4)

            page.keyboard.press("e")
            draw_stroke(page, (250, 0), (350, 0))
            page.keyboard.press("Control+z")
            page.keyboard.press("Control+z")
            wait_for_map(page, 10)
            assert list_saved_classes(project) == [MARKUP_NAME]

            # A full disk, and a reload with the stroke still unsaved.
            page.route(
                "**/edits", lambda route: route.fulfill(status=507, body="The disk is full.")
            )
            page.keyboard.press("p")
            for x, y in (1000, 200), (1100, 200), (1100, 300):
                page.mouse.click(x, y)
            page.keyboard.press("Enter")
            expect(page.locator("#connection-error")).to_contain_text("disk is full")
            page.reload()
            expect(page.locator("#save-state")).to_have_text("1 unsaved edit")
            page.unroute_all()
            expect(page.locator("#save-state")).to_contain_text("Saved")
            assert len(list_saved_classes(project)) == 2

            context.set_offline(True)
            draw_stroke(page, (-200, 0))
            expect(page.locator("#connection-error")).to_contain_text("not responding")
            context.set_offline(False)
            expect(page.locator("#connection-error")).to_be_hidden()
            assert len(list_saved_classes(project)) == 3

            second_page = open_page(context, url)
            expect(second_page.locator("#tab-notice")).to_be_visible()
            second_page.close()

        draw_stroke(page, (-100, -100), (-100, 100))  # The server has been killed.
        expect(page.locator("#connection-error")).to_contain_text("keeps 1 unsaved edit")
        with start_server("annotate", "-o", project, "--port", urlsplit(url).port) as (_, url):
            expect(page.locator("#connection-error")).to_contain_text("restarted")
            page.close()
            expect(open_page(context, url).locator("#save-state")).to_contain_text("Saved")
            assert list_saved_classes(project) == [MARKUP_NAME, "Class 2"] + [MARKUP_NAME] * 2
    assert errors == []
