"""The bundled model on real data, which it was neither trained nor tuned on."""

import numpy as np
import torch
from PIL import Image

import uni3d
from uni3d.data.panoramas import read_panorama
from uni3d.geometry.camera import Camera
from uni3d.geometry.equirect import perspective_crop
from uni3d.model.dinov2 import dinov2_tokens
from uni3d.use.likeness import not_a_room
from uni3d.use.photo_scores import abs_rel


def test_prq_on_real_front3d_frames(outside, model):
    scores = uni3d.evaluate(outside("real/front3d"), model)
    whole, lifted = scores.prq, scores.lifted
    assert whole.frames == 13
    assert whole.mean().prq >= 35
    assert whole.mean().prq > lifted.mean().prq


def test_depth_on_real_photos_beats_a_constant(outside, model):
    errors, constant_errors = [], []
    for path in sorted(outside("real/photos/sun").glob("rgb_*.png"))[:5]:
        true = np.array(Image.open(path.with_name(path.name.replace("rgb", "depth")))) / 8000
        errors.append(abs_rel(uni3d.reconstruct(path, model, focal=529.5).depth, true))
        constant_errors.append(abs_rel(np.full_like(true, 2.5), true))
    assert np.mean(errors) < 0.7 * np.mean(constant_errors)


def test_a_real_bedroom_has_a_bed_a_floor_and_walls(outside, model):
    pixels = read_panorama(outside("real/panoramas/furnished/bedroom_aligned.png"))[0]
    room = uni3d.reconstruct(perspective_crop(pixels, Camera.from_fov(320, 240, 80), 0.85, 0.35), model, fov=80).room
    assert "bed" in [item.label for item in room.objects]
    assert {"floor", "wall"} <= set(room.surfaces)


def test_real_rooms_are_not_called_unreliable(outside):
    for path in sorted(outside("real/photos").glob("*/rgb_*.png")):
        pixels = np.array(Image.open(path).convert("RGB").resize((320, 240)))
        assert not not_a_room(pixels, dinov2_tokens(torch.from_numpy(pixels).permute(2, 0, 1)[None])), path.name
