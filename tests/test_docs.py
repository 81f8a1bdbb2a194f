import re
import shlex
from pathlib import Path

import numpy as np
import pyogrio
import pytest
import shapely
import tifffile
import typer
from PIL import Image

import vgcn
from tests.synthetic_images import make_blob_image, write_scene, write_video
from vgcn import nn
from vgcn.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LANDSAT_PRODUCT = "LC08_L2SP_190024_20240611_02_T1"
COMMANDS = typer.main.get_command(app).commands


def write_photos():
    names = [f"photos/{'ab'[i % 2]}/{i}.png" for i in range(20)] + ["photo.jpg", "new/a.jpg"]
    for i, path in enumerate(map(Path, names)):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(make_blob_image(40, 60, seed=i)).save(path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_blocks_run_and_links_resolve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    write_photos()
    text = page.read_text(encoding="utf-8")
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, {})

    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings
            ]


def write_annotations():
    for directory, pixels in (
        ("images", make_blob_image(16, 16)),
        ("masks", np.eye(16, dtype=np.uint8)),
    ):
        Path(directory).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(f"{directory}/a.png")
    write_scene("scene.tif", make_blob_image(16, 16))
    for directory in map(Path, (LANDSAT_PRODUCT, "downloads")):
        directory.mkdir()
        for band, pixels in enumerate(make_blob_image(16, 16).transpose(2, 0, 1), 2):
            write_scene(directory / f"{LANDSAT_PRODUCT}_SR_B{band}.TIF", pixels)
    boxes, names = shapely.box([0, 8], 0, [7, 15], 15), [np.array(["a", "b"], object)]
    projected_boxes = shapely.transform(boxes, lambda xy: xy * (10, -10) + (500_000, 4_600_000))
    for file, shapes, crs in (
        ("drawn.geojson", boxes, 4326),
        ("fields.shp", projected_boxes, 32632),
        ("fields.gpkg", projected_boxes, 32632),
    ):
        layer_options = {"geometry_type": "Polygon", "crs": f"EPSG:{crs}"}
        pyogrio.raw.write(file, shapely.to_wkb(shapes), names, ["class"], **layer_options)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_commands_run(page, tmp_path, monkeypatch, vgcn_cli):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    lines = [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]
    monkeypatch.chdir(tmp_path)
    for i in range(20):  # A directory takes precedence over a built-in data set of that name.
        for directory in ("tiles", "mnist", "fashion-mnist"):
            (path := Path(directory, "ab"[i % 2], f"slide{i // 4}_{i}.png")).parent.mkdir(
                parents=True, exist_ok=True
            )
            Image.fromarray(make_blob_image(16, 16, seed=i)).save(path)
    write_photos()
    for name in ("digit.png", "core.jpg"):
        Image.fromarray(make_blob_image(16, 16)).save(name)
    tifffile.imwrite(
        "slide.svs", make_blob_image(48, 48), description="Aperio\n|MPP = 0.5", metadata=None
    )
    write_video(Path("clip.mp4"), [make_blob_image(16, 16)] * 3)
    write_annotations()

    is_guide = page.stem in ("photos", "slide", "scene")  # Run their commands unmodified.
    for name, *arguments in (tokens[1:] for tokens in lines if tokens[:1] == ["vgcn"]):
        # These are tested elsewhere, so only parse them.
        if {"reproduce", "annotate", "--scheduler", "--fine-tune"} & {name, *arguments}:
            COMMANDS[name].make_context(name, arguments)
        else:
            extra_flags = ["--overwrite", "--epochs", 1] if name == "train" and not is_guide else []
            assert vgcn_cli(name, *arguments, *extra_flags)[0] == 0


def test_references_list_every_public_name_and_flag():
    api, commands = (
        (ROOT / "docs" / name).read_text("utf-8") for name in ("api.md", "commands.md")
    )
    for name in [*vgcn.__all__, *nn.__all__]:
        assert re.search(rf"^::: vgcn\.(nn\.)?{name}$", api, re.MULTILINE)
    for command in COMMANDS.values():
        for option in command.params:
            names = [name for name in option.opts + option.secondary_opts if name.startswith("--")]
            assert not names or any(re.search(rf"{name}[` ]", commands) for name in names)
