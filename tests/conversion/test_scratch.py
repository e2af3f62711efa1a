"""A conversion leaves nothing in the system's temporary folder, and clears what killed ones have left."""

import os
import signal
import tempfile

import pytest
from conversions import labelled, place  # noqa: F401

import feedline as fl
from feedline.storage.write.scratch import scratch_folder


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.mark.parametrize("format", ["feedline", "tfrecord", "webdataset"])
def test_neither_success_nor_failure_leaves_anything(place, temporary, format):
    source = fl.from_arrays(labelled(3000))
    with pytest.raises(Exception, match="division"):
        place.convert(source.map(lambda label: 1 // (int(label) - 2900), on="label"), format=format, shards=2)
    assert list(temporary.iterdir()) == []
    place.convert(source, format=format, shards=2)
    assert list(temporary.iterdir()) == []


def test_a_killed_owners_folder_is_removed_and_a_living_ones_is_kept(temporary):
    (temporary / "feedline-other").mkdir()
    with scratch_folder() as living:
        if not (child := os.fork()):
            with scratch_folder() as folder:
                (folder / "draft").touch()
                os.kill(os.getpid(), signal.SIGKILL)
        os.waitpid(child, 0)
        assert len(list(temporary.glob("*/draft"))) == 1
        with scratch_folder() as later:
            assert set(temporary.iterdir()) == {living, later, temporary / "feedline-other"}
    assert [path.name for path in temporary.iterdir()] == ["feedline-other"]
