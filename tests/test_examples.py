import re
import runpy
from pathlib import Path

import pytest
import torch
from torch_geometric.loader import DataLoader

import vgcn
from tests.synthetic_images import make_bar_dataset

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example_reaches_minimum_accuracy(path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(path), run_name="__main__")
    assert float(re.search(r"accuracy (\S+)", capsys.readouterr().out)[1]) > 0.75


@pytest.mark.parametrize("method", torch.multiprocessing.get_all_start_methods()[:2])
def test_loader_workers_yield_same_batches(method):
    dataset = vgcn.images_to_graphs(*make_bar_dataset(12), n_jobs=2).to_pyg()
    loader = DataLoader(dataset, 4, num_workers=1, multiprocessing_context=method)
    for actual, expected in zip(loader, DataLoader(dataset, 4), strict=True):
        torch.testing.assert_close(actual.to_dict(), expected.to_dict())
