import csv
import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

import vgcn
from tests.synthetic_images import make_bar_dataset, make_blob_image
from vgcn.datasets.samples import Dataset
from vgcn.runs.classification import run_classification

CLASS_NAMES = (
    "<img src=x onerror=document.title='run'>",
    "</th><script>document.title='run'</script> $a^$",
)


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.fixture(scope="module")
def report_path(tmp_path_factory):
    images, y = make_bar_dataset(60)
    y[:20] = np.random.default_rng(0).integers(2, size=20)  # Label noise causes mistakes to report.
    directory = tmp_path_factory.mktemp("run")
    run_classification(
        vgcn.VGCNClassifier(epochs=4),
        Dataset(images[..., None], y=y, classes=CLASS_NAMES),
        directory,
        folds=2,
    )
    return directory / "report.html"


def assert_report_is_valid(page):
    assert set(CLASS_NAMES) < set(page.texts)
    assert {"Learning curves", "The worst mistakes", "Precision", "Recall"} < set(page.texts)
    assert any(text.startswith("Cross-validation") for text in page.texts)
    assert not {"script", "link"} & {tag for tag, _ in page.tags}
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert len(sources) > 1
    assert all(source.startswith("data:image/png;base64,iVBOR") for source in sources)


def test_report_is_self_contained_and_escapes_class_names(report_path):
    assert_report_is_valid(ParsedPage(report_path.read_text(encoding="utf-8")))


@pytest.mark.skipif(not shutil.which("chromium"), reason="Needs Chromium.")
def test_chromium_parses_report_without_running_scripts(report_path, tmp_path):
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking --dump-dom"
    flags += " --disable-component-update --disable-sync --disable-quic"
    flags += " --no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path}", report_path.as_uri()]
    page = ParsedPage(subprocess.run(command, capture_output=True, text=True, timeout=120).stdout)
    assert_report_is_valid(page)
    assert "run" not in page.texts


def read_csv_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("name", "key"), [("test", "test_accuracy"), ("val", "val_accuracy"), ("folds", "cv_accuracy")]
)
def test_saved_predictions_reproduce_scores(report_path, name, key):
    rows = read_csv_rows(report_path.with_name(f"predictions-{name}.csv"))
    split = read_csv_rows(report_path.with_name("split.csv"))
    assert [(row["image"], row["label"]) for row in rows] == [
        (row["image"], row["label"]) for row in split if name in (row["split"], "folds")
    ]
    metrics = json.loads(report_path.with_name("metrics.json").read_text())
    is_correct = [row["label"] == row["prediction"] for row in rows]
    assert np.mean(is_correct) == pytest.approx(metrics[key])
    for row in rows:
        assert sum(float(row[f"p_{name}"]) for name in CLASS_NAMES) == pytest.approx(1, abs=1e-5)
        assert row["confidence"] == row[f"p_{row['prediction']}"]
    if name == "test":
        assert np.mean([row["unfamiliar"] == "true" for row in rows]) == metrics["unfamiliar_share"]


def test_suspects_come_from_folds_and_have_thumbnails(report_path):
    rows = read_csv_rows(report_path.with_name("predictions-folds.csv"))
    mistakes = [row for row in rows if row["label"] != row["prediction"]]
    expected = [row["image"] for row in sorted(mistakes, key=lambda r: float(r[f"p_{r['label']}"]))]
    assert [
        row["image"] for row in read_csv_rows(report_path.with_name("suspects.csv"))
    ] == expected
    suspects = json.loads(report_path.with_name("metrics.json").read_text())["suspects"]
    assert [str(row["image"]) for row in suspects] == expected
    page = ParsedPage(report_path.read_text(encoding="utf-8"))
    thumbnails = [
        attributes for _, attributes in page.tags if attributes.get("class") == "thumbnail"
    ]
    assert len(thumbnails) >= min(len(expected), 24) > 0


def test_leaks_are_counted_and_conflicts_listed(vgcn_cli, tmp_path):
    rows = [(i, "ab"[i % 2], "train" if i < 20 else "test", f"p{i}") for i in range(24)]
    rows += [(20, "a", "train", "p30"), (21, "b", "train", "p31")]  # Duplicates of test images.
    rows += [(24, "a", "train", "p22")]  # Same patient as a test image.
    rows += [(0, "b", "train", "p32")]  # A duplicate with a different label.
    lines = ["path,label,split,patient"]
    for i, (seed, *cells) in enumerate(rows):
        Image.fromarray(make_blob_image(seed=seed)).save(tmp_path / f"{i}.png")
        lines.append(",".join([f"{i}.png", *cells]))
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    run = tmp_path / "run"
    _, output_lines = vgcn_cli(
        "train", tmp_path / "labels.csv", "-o", run, "--epochs", 1, "--folds", 2
    )
    assert "on 4 images of 4 group(s) (95% interval" in output_lines[1]
    assert "2 copies of held-out images and 1 images of held-out groups" in output_lines[1]

    metrics = json.loads((run / "metrics.json").read_text())
    assert {"copies": 2, "shared_groups": 1, "conflicts": 1}.items() < metrics["leaks"].items()
    assert [[row["index"] for row in pair] for pair in metrics["conflicts"]] == [[0, 27]]
    excluded = [(row["split"], row["fold"]) for row in read_csv_rows(run / "split.csv")[24:27]]
    assert excluded == [("left out", "")] * 3
    page = ParsedPage((run / "report.html").read_text(encoding="utf-8"))
    assert {"Alike, but labelled differently", "0.png", "27.png"} < set(page.texts)
    assert any("2 as copies" in text for text in page.texts)
