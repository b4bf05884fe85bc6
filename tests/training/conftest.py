import pytest
import yaml

from gridsight.data.demo import write_shapes
from tests.training.tiny import TINY


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("shapes"), {"train": 26, "val": 7}, 64)


@pytest.fixture(scope="session")
def tiny_cfg(tmp_path_factory):
    path = tmp_path_factory.mktemp("cfg") / "tiny.yaml"
    path.write_text(yaml.safe_dump(TINY))
    return path


@pytest.fixture
def options(shapes, tiny_cfg, tmp_path):
    """A run of a fraction of a second."""
    quick = {"epochs": 3, "imgsz": 64, "batch_size": 8, "noplots": True, "device": "cpu"}
    return {"data": shapes, "cfg": tiny_cfg, "project": tmp_path / "runs", **quick}
