import pytest
import torch

from uni3d.geometry.camera import FRONT3D_CAMERA
from uni3d.model.segmentation import Segmentation
from uni3d.model.walls import straighten_walls
from uni3d.scene.records import WALL


@pytest.mark.parametrize("lintel", [8, 50, 100], ids="{} rows".format)
def test_a_wall_is_flattened_and_its_open_door_stays_open(lintel):
    true = torch.full((120, 160), 2.5)
    true[lintel:, 60:100] = 5
    noisy, wall = true * (1 + 0.02 * torch.randn_like(true)), torch.full(true.shape, WALL)
    segment = torch.tensor([0]), torch.tensor([WALL]), torch.ones(1), torch.ones(1, 120, 160)
    found = straighten_walls(Segmentation(*segment, 0 * wall, noisy, noisy, wall), FRONT3D_CAMERA)
    error = (found.depth / true - 1).abs()
    assert error[:, :55].max() < 0.01
    assert error[:, 60:100].mean() < 0.03
