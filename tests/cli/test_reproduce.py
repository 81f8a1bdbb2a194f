import json
import re

from PIL import Image

from vgcn.paper import context
from vgcn.paper.experiments import EXPERIMENTS, FIGURE_FILES


def test_quick_run_writes_all_outputs_and_reuses_cache(tmp_path, vgcn_cli, monkeypatch):
    monkeypatch.setattr(context, "QUICK_IMAGE_COUNT", 100)
    monkeypatch.setattr(
        "vgcn.runs.classification.write_report", lambda *_: None
    )  # Saves 1 s per run.
    status, (output,) = vgcn_cli("reproduce", "--quick", "-o", tmp_path, "--json")
    assert (status, output["experiments"]) == (0, list(EXPERIMENTS))
    page, results = ((tmp_path / f"results.{suffix}").read_text() for suffix in ("md", "json"))
    cells = json.loads(results)["table3"]["numbers"]
    assert f"| hgnn | {100 * cells[0]['test_accuracy']:.2f} | 96.19 | 96.22 |" in page
    figure_names = re.findall(r"\]\((.*)\)", page)
    assert [Image.open(tmp_path / name).format for name in figure_names] == ["PNG"] * 8
    assert figure_names == [name for names in FIGURE_FILES.values() for name in names]

    monkeypatch.setattr(context, "run_classification", None)
    assert vgcn_cli("reproduce", "table3", "speed", "--quick", "-o", tmp_path)[0] == 0
    assert (tmp_path / "results.md").read_text() == page


def test_truncated_schedule_is_reported(tmp_path):
    run = context.ExperimentContext(tmp_path, {}, False, 0, "cpu", print).train_model(
        "digits", "vgcn-gat", n_segments=9
    )
    assert str(run).endswith("(1 of 300 epochs)")


def test_rejects_unknown_names(tmp_path, vgcn_cli):
    assert "table3" in vgcn_cli("reproduce", "table9", "-o", tmp_path)[0]
    assert "NAME=PATH" in vgcn_cli("reproduce", "--data", tmp_path, "-o", tmp_path)[0]
