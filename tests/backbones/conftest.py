import pytest

from vgcn.nn import device_backbone


@pytest.fixture
def cpu_as_device(monkeypatch):
    """Run backbones on the CPU as they run on a GPU."""
    monkeypatch.setattr(device_backbone, "BACKBONE_DEVICE_TYPES", ("cpu",))
    yield
    device_backbone._attach_runner.cache_clear()
    device_backbone._open_runner.cache_clear()
