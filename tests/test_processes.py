"""A step or a score is the same however it is divided."""

import os
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import two_processes

from uni3d.data.catalogue import Stock
from uni3d.data.generated import save_generated
from uni3d.data.views import room_frames

ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def emptied(frame):
    """A black picture with no label, no depth and no surface."""
    image = replace(frame.image, **{name: 0 * values for name, values in vars(frame.image).items()})
    volume = replace(
        frame.volume.select(np.zeros(len(frame.volume.coords), bool)), weights=np.ones((256,) * 3, np.uint8)
    )
    return replace(frame, picture=replace(frame.picture, pixels=0 * frame.picture.pixels), image=image, volume=volume)


@pytest.fixture(scope="module", params=["two rooms", "one is empty"])
def folder(request, frame, tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    other = emptied(frame) if "empty" in request.param else next(room_frames(3, Stock(folder=None), lived_in=False))
    for number, each in enumerate((frame, other)):
        save_generated(folder / "rooms" / f"frame_{number:04d}.npz", each)
    return folder


@pytest.fixture(scope="module")
def alone(folder):
    return two_processes.measure(folder)


def assert_same(divided, alone):
    for name, expected in alone.items():
        if "gradient" in name:
            assert (divided[name] - expected).norm() < 1e-3 * expected.norm(), name
        else:
            assert divided[name] == pytest.approx(expected, rel=1e-3), name


def test_two_processes_equal_one(folder, alone):
    subprocess.run(
        [sys.executable, two_processes.__file__, folder, free_port()], env=ONE_THREAD, check=True, timeout=300
    )
    divided = torch.load(folder / "results.pt", weights_only=True)
    assert (divided["processes"], divided["scores"]["frames"]) == (2, 2)
    assert_same(divided, alone)


def test_two_passes_equal_one(folder, alone):
    assert_same(two_processes.measure(folder, accumulate=2), alone)


def test_training_from_accelerate_launch(tmp_path):
    """The second stage has a batch of one, so there one process has nothing to do."""
    tools = Path(sys.executable).parent
    launch = ["launch", "--multi_gpu", "--num_processes", "2", "--main_process_port", free_port(), "--no_python"]
    train = ["train", "--preset", "toy", "--image-steps", "2", "--volume-steps", "1", "--device", "cpu"]
    command = [tools / "accelerate", *launch, tools / "uni3d", *train]
    result = subprocess.run(command, cwd=tmp_path, env=ONE_THREAD, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("model.safetensors") == 1
    assert (tmp_path / "runs/toy/model.safetensors").exists()
