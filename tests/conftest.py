import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import uni3d
from uni3d.data.catalogue import Stock
from uni3d.data.folders import find_frames
from uni3d.data.front3d import write_frame
from uni3d.data.generated import save_generated
from uni3d.data.views import room_frames
from uni3d.use.reconstruct import SAMPLE, SAMPLE_FOV

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")

TEST_DATA = Path(os.environ.get("UNI3D_TEST_DATA", Path(__file__).parents[2] / "shared"))


@pytest.fixture
def progress(tmp_path, monkeypatch):
    """The folder in which evaluations save their totals, which they now do after every case."""
    monkeypatch.setattr("uni3d.basics.progress.user_cache_path", lambda _: tmp_path / "progress")
    monkeypatch.setattr("uni3d.basics.progress.SAVE_EVERY", 0)
    return tmp_path / "progress"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def outside():
    """Finds test data that may not be distributed with the project, or skips."""

    def find(relative):
        if not (TEST_DATA / relative).exists():
            pytest.skip(f"needs {relative} in the folder that UNI3D_TEST_DATA names")
        return TEST_DATA / relative

    return find


@pytest.fixture(scope="session")
def house(outside):
    return outside("real/front3d/70f7c6c1-c48f-4106-bcef-40b80b84bbad")


@pytest.fixture(scope="session")
def files(frame, tmp_path_factory):
    """The generated view, in our layout and in the benchmark's."""
    folder = tmp_path_factory.mktemp("frames")
    save_generated(folder / "frame_0000.npz", frame)
    write_frame(folder, frame)
    return find_frames(folder)


@pytest.fixture(scope="session")
def frame():
    """A generated view in the benchmark's look, with its volume."""
    return next(room_frames(1, Stock(folder=None), lived_in=False))


@pytest.fixture
def trap(tmp_path):
    """An object that makes the file `trap.path` if a pickle of it is run."""

    class Trap:
        path = tmp_path / "sprung"

        def __reduce__(self):
            return Path.touch, (self.path,)

    return Trap()


@pytest.fixture(scope="session")
def model():
    return uni3d.load(device="cpu")


@pytest.fixture(scope="session")
def scene(model):
    return uni3d.reconstruct(SAMPLE, model, fov=SAMPLE_FOV)


@pytest.fixture(scope="session")
def saved(scene, tmp_path_factory):
    return scene.save(tmp_path_factory.mktemp("scenes") / "sample")


@pytest.fixture
def command(tmp_path):
    """Runs the installed `uni3d` command in an empty folder."""

    def run(*arguments, **environment):
        program = Path(sys.executable).with_name("uni3d")
        words = [str(word) for word in (program, *arguments)]
        return subprocess.run(words, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True)

    return run


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return request.param


@pytest.fixture
def browser():
    """Chromium, with WebGL in software."""
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    from playwright.sync_api import sync_playwright

    flags = ["--use-angle=swiftshader", "--enable-unsafe-swiftshader"]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=flags) as launched:
        yield launched
