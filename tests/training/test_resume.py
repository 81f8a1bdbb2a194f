import errno
import os

import pytest
import torch

import vgcn
from tests.synthetic_images import make_bar_dataset
from tests.training.helpers import CLASSIFIER_NETWORKS
from vgcn.training import step
from vgcn.training.trainer import Trainer


def make_classifier(model, **options):
    defaults = {"n_segments": 16, "epochs": 5, "batch_size": 16, "random_state": 3}
    return vgcn.VGCNClassifier(model, **defaults | options)


def fail_on_call(patch, owner, name, call_number, error):
    original, calls = getattr(owner, name), []

    def call_or_raise(*arguments):
        calls.append(None)
        if len(calls) == call_number:
            raise error
        return original(*arguments)

    patch.setattr(owner, name, call_or_raise)


@pytest.mark.parametrize("model", CLASSIFIER_NETWORKS)
@pytest.mark.parametrize(
    "failure",
    [
        (step, "copy_to_device", 19, KeyboardInterrupt()),
        (os, "fsync", 3, OSError(errno.ENOSPC, "No space left on device")),
    ],
)
def test_resumed_run_matches_uninterrupted_run(model, failure, tmp_path, monkeypatch):
    data, checkpoint = make_bar_dataset(80), tmp_path / "checkpoint"
    uninterrupted = make_classifier(model).fit(*data)
    with monkeypatch.context() as patch:
        fail_on_call(patch, *failure)
        with pytest.raises(type(failure[-1])):
            make_classifier(model).fit(*data, checkpoint=checkpoint)
    assert list(tmp_path.iterdir()) == [checkpoint]
    fail_on_call(
        monkeypatch, Trainer, "_train_epoch", 5, AssertionError("Training restarted from epoch 0.")
    )
    resumed = make_classifier(model).fit(*data, checkpoint=checkpoint)
    assert resumed.history_ == uninterrupted.history_
    torch.testing.assert_close(
        resumed.network_.state_dict(), uninterrupted.network_.state_dict(), rtol=0, atol=0
    )


def test_resume_rejects_mismatched_checkpoint(tmp_path):
    (images, y), checkpoint = make_bar_dataset(30), tmp_path / "checkpoint"
    make_classifier("vgcn-gat", epochs=1).fit(images, y, checkpoint=checkpoint)
    with pytest.raises(ValueError, match="epochs is 1 in the checkpoint, but 2 was requested"):
        make_classifier("vgcn-gat", epochs=2).fit(images, y, checkpoint=checkpoint)
    with pytest.raises(ValueError, match="model is 'vgcn-gat' in the checkpoint"):
        make_classifier("vgcn-gcn", epochs=1).fit(images, y, checkpoint=checkpoint)
    images[7, 0, 0] += 1
    with pytest.raises(ValueError, match="the data differs"):
        make_classifier("vgcn-gat", epochs=1).fit(images, y, checkpoint=checkpoint)
