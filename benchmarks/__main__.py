"""Run the benchmarks, and write their tables and the plot of ratios into the docs."""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter

from benchmarks.common import COMPARISON_COLUMNS

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
PAGES = DOCS_DIRECTORY / "performance.md", DOCS_DIRECTORY / "accuracy.md"
DATA_HELP = {  # A dataset without a description can be downloaded.
    "mnist": "",
    "fashion-mnist": "",
    "cifar10": "",
    "kather": "a directory per class of Kather's tiles",
    "flowers": "a directory per class of photos",
    "bsds": "NAME.jpg, and NAME.npz with segmentations and boundaries",
    "large": "a large RGB image",
    "camvid": "images/ and masks/, each with train/, val/ and test/",
    "dubai": "the scenes, and split.csv",
    "glands": "images/ and masks/",
    "nuclei": "images/ and numbered masks/, each with test/",
    "landsat": "a scene LE7*, and training_data.shp",
    "video": "a clip of 100 frames or more",
}
# PyG is up to twice as fast if glibc's allocator does not return memory to the system.
MALLOC_ENVIRONMENT = dict.fromkeys(["MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"], str(2**32))
# Each block of the pages: its module and arguments. run:NAME is a model of that data without a
# backbone, backbone:NAME is a default one, slides:NAME is cross-validated, and =TEXT is a literal.
BLOCKS = {
    "graphs": "graphs fashion-mnist cifar10",
    "inputs": "inputs large",
    "functions": "functions fashion-mnist",
    "networks": "networks fashion-mnist",
    "commands": "commands kather",
    "large": "large video large",
    "slides": "slides large",
    "methods": "methods bsds",
    "boundaries": "boundaries camvid dubai",
    "small-regions": "small_regions large camvid dubai",
    "baselines": "baselines mnist",
    "photos": "photos flowers large",
    "scale": "scale fashion-mnist",
    "resolution": "resolution run:kather",
    "explanations-kather": "explanations run:kather kather",
    "explanations-flowers": "explanations backbone:flowers flowers",
    "explanations-fashion": "explanations run:fashion-mnist fashion-mnist",
    "copies": "copies mnist fashion-mnist cifar10 kather",
    "unfamiliar": "unfamiliar kather flowers bsds",
    "suspects": "suspects kather",
    "regions-camvid": "regions =camvid camvid",
    "regions-dubai": "regions =dubai dubai",
    "regions-glands": "regions =glands glands",
    "segmenters-camvid": "segmenters =camvid camvid =default =best =head",
    "segmenters-camvid-10": "segmenters =camvid-10 camvid =none =default",
    "segmenters-dubai": "segmenters =dubai dubai =default =best =head",
    "segmenters-ablation": "segmenters =camvid camvid =snic =grid =no-edges",
    "strokes-dubai": "strokes =dubai dubai",
    "strokes-camvid": "strokes =camvid camvid",
    "strokes-landsat": "strokes =landsat landsat",
    "corrections-dubai": (
        "interactive =dubai dubai =--methods =interactive =plain =forest =full-forest =fit"
        " =fit-backbone"
    ),
    "corrections-camvid": "interactive =camvid camvid =--methods =interactive =forest =probe",
    "corrections-glands": "interactive =glands glands =--methods =interactive =forest =probe",
    "suggestions": "interactive =dubai dubai =--suggestions",
    "annotate-app": "annotate_app large",
    "drawn-slides": "drawn_slides large",
    "instances": "instances nuclei =balanced =mosaic =--peers =2x32",
    "instances-few": "instances nuclei =few =--peers =2x16",
    "object-tables": "object_tables nuclei",
    "backbones": "backbones flowers",
    "tissue": "tissue backbone:kather slides:kather",
    "mosaics": "mosaics =kather kather",
    "mosaics-flowers": "mosaics =flowers flowers =--backbones =none =auto",
    "ablation": "ablation cifar10 kather",
}
TRAIN_OPTIONS = {
    "run": ["--backbone", "none"],
    "backbone": [],
    "slides": ["--group", r"CRC-Prim-HE-(\d\d)", "--folds", "5"],
}
PLOTTED_BLOCKS = "graphs", "inputs", "small-regions", "functions", "networks", "large"


def make_block_pattern(name):
    return re.compile(rf"(<!-- {name} -->\n)(.*?)(<!-- end -->)", re.DOTALL)


def replace_block(name, text):
    pattern = make_block_pattern(name)
    (page,) = [page for page in PAGES if pattern.search(page.read_text("utf-8"))]
    updated = pattern.sub(lambda m: f"{m[1]}\n{text.strip()}\n\n{m[3]}", page.read_text("utf-8"))
    page.write_text(updated, "utf-8")


def plot_speedups():
    """Plot the ratios that are parsed from the page's tables, so that the two always agree."""
    text, labels, ratio_labels = PAGES[0].read_text("utf-8"), [], []
    for name in PLOTTED_BLOCKS:
        for line in make_block_pattern(name).search(text)[2].splitlines():
            cells = line.strip("| ").split(" | ")
            if len(cells) == len(COMPARISON_COLUMNS) and cells[-1].endswith("x"):
                labels.append(f"{cells[0]}  |  {cells[2]}".replace("`", ""))
                ratio_labels.append(cells[-1])
    ratios = [float(label[:-1].replace(",", "")) for label in ratio_labels]
    figure = Figure((11, 1 + 0.21 * len(ratios)), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="speed-up over the peer; dotted at 2x")
    colours = ["#1f6bff" if ratio >= 1 else "#d9480f" for ratio in ratios]
    bars = axes.barh(range(len(ratios)), [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, ratio_labels, padding=3, size=8)
    axes.set_yticks(range(len(ratios)), labels, size=8)
    axes.axvline(2, color="black", linestyle=":", linewidth=1)
    axes.set(ylim=(len(ratios), -1), xlim=(min([*ratios, 1]) / 2, max([*ratios, 2]) * 2.5))
    axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS_DIRECTORY / "images" / "speed.png", dpi=100)


def resolve_argument(token, paths, runs_directory):
    """Return the argument for a token of `BLOCKS`, first training its run if that is missing."""
    if token.startswith("="):
        return token[1:]
    run_type, _, name = token.rpartition(":")
    if not run_type:
        return paths[name]
    run = runs_directory / (name if run_type == "run" else f"{name}-{run_type}")
    if not (run / "metrics.json").exists():
        arguments = ["train", paths[name], "-o", run, "--overwrite", *TRAIN_OPTIONS[run_type]]
        subprocess.run([sys.executable, "-m", "vgcn", *arguments], check=True)
    return run


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("blocks", nargs="*", help=f"by default all: {', '.join(BLOCKS)}")
    data_help = "; ".join(
        f"{name}: {text or 'else downloaded'}" for name, text in DATA_HELP.items()
    )
    parser.add_argument("--data", action="append", default=[], metavar="NAME=PATH", help=data_help)
    parser.add_argument("--runs", type=Path, default=Path("vgcn-runs"), help="stores the models")
    arguments = parser.parse_args()
    paths = {name: name for name, text in DATA_HELP.items() if not text}
    paths |= dict(text.partition("=")[::2] for text in arguments.data)
    if unknown := {*arguments.blocks} - {*BLOCKS} | {*paths} - {*DATA_HELP}:
        parser.error(f"unknown block or dataset: {', '.join(sorted(unknown))}")

    for name in arguments.blocks or BLOCKS:
        module, *tokens = BLOCKS[name].split()
        if missing := {token.rpartition(":")[2] for token in tokens if token[0] != "="} - {*paths}:
            print(f"{name}: skipped. Add --data {min(missing)}=PATH.")
            continue
        command = [sys.executable, "-m", f"benchmarks.{module}"]
        command += [resolve_argument(token, paths, arguments.runs) for token in tokens]
        environment = os.environ | (MALLOC_ENVIRONMENT if name in ("networks", "baselines") else {})
        text = subprocess.check_output(command, env=environment, encoding="utf-8")
        print(f"{name}{text}", flush=True)
        replace_block(name, text)
    plot_speedups()


if __name__ == "__main__":
    main()
