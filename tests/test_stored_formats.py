"""Files of every format version, as that version wrote them. Add to `fixtures/`; never write these again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from regression import SCHEDULE, Regression
from safetensors.torch import save_file

import uni3d
from uni3d.basics.files import InputError
from uni3d.basics.results import holds_another
from uni3d.data.folders import find_frames
from uni3d.data.generated import SetPlan, generate
from uni3d.panorama.cases import counted, find_cases
from uni3d.panorama.generate import PanoramaPlan, generate_panoramas
from uni3d.panorama.network import load_panorama_model
from uni3d.training.trainer import Trainer
from uni3d.use.drafts import open_draft
from uni3d.use.panorama import SAMPLE

STORED = Path(__file__).parent / "fixtures" / "format-1"


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "stored")


@pytest.mark.parametrize("name", ["photo", "panorama"])
def test_a_scene(name):
    room, plain = uni3d.read_room(STORED / name / "scene.json"), json.loads((STORED / name / "scene.json").read_text())
    assert len(room.objects) == len(plain["objects"]) > 1
    for item, entry in zip(room.objects, plain["objects"], strict=True):
        assert (item.id, item.label, item.supported_by) == (entry["id"], entry["class"], entry["supported_by"])
        assert np.allclose(item.box.axes.T, entry["box"]["axes"], atol=1e-5)
    assert (room.layout is not None) == (name == "panorama")
    assert holds_another(STORED / name, ["another picture"])


@pytest.mark.parametrize(("name", "load"), [("photo", uni3d.load), ("panorama", load_panorama_model)])
def test_weights(name, load, tmp_path):
    """The files would be megabytes, so the header and the shape of each weight are what is kept."""
    header, shapes = json.loads((STORED / f"{name}-weights.json").read_text())
    save_file({key: torch.ones(shape) for key, shape in shapes.items()}, tmp_path / "a", header)
    assert all((weight == 1).all() for weight in load(tmp_path / "a", "cpu").parameters())


def test_an_edited_scene():
    draft = open_draft(STORED / "draft.json", SAMPLE)
    assert len(draft.objects) == len(draft.links) == len(draft.masks) > 3
    assert draft.masks[draft.mask_at(0.5, 0.72)].label == "bed"


def test_a_checkpoint_resumes(stored):
    trainer = Trainer(Regression(), SCHEDULE.with_steps(40), stored / "run.pt")
    assert trainer.step == 30
    assert [row["step"] for row in trainer.run()] == [10, 20, 30, 40]


def test_generated_sets_open_and_are_accepted_for_extending(stored):
    [file] = find_frames(generate(stored / "rooms", SetPlan(1, 1, 1, 0), furniture=None))
    frame = file.read()
    assert frame.picture.pixels.shape == (240, 320, 3)
    assert {10, 11} <= set(frame.volume.classes)
    [file] = find_cases(generate_panoramas(stored / "panoramas", PanoramaPlan(1), furniture=None))
    assert len(counted(file.read())) > 1


def test_a_later_version_is_named(stored):
    path = stored / "photo/scene.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
    with pytest.raises(InputError, match=r"format version 2.*Upgrade"):
        uni3d.read_room(path)
