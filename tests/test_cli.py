import json
import shutil
import socket

import numpy as np
import pytest
from PIL import Image
from skimage import data as samples

from uni3d.basics.files import InputError
from uni3d.basics.settings import choose_device, read_settings
from uni3d.use.reconstruct import SAMPLE


def test_demo(command, tmp_path):
    result = command("demo")
    assert (result.returncode, result.stderr) == (0, "")
    assert json.loads((tmp_path / "out/sample/scene.json").read_text())["objects"]


def test_bad_files_get_one_line_each_and_the_batch_goes_on(command, tmp_path):
    (tmp_path / "empty.png").touch()
    (tmp_path / "notes.jpg").write_text("not a picture")
    (tmp_path / "cut.jpg").write_bytes(SAMPLE.read_bytes()[:3000])
    (tmp_path / "folder").mkdir()
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/._küche <b>.jpg").write_text("what macOS leaves on other disks")
    shutil.copy(SAMPLE, tmp_path / "photos/küche <b>.JPG")
    good = [shutil.copy(SAMPLE, tmp_path / "küche <b>.jpg"), "photos"]
    bad = ["missing.png", "empty.png", "notes.jpg", "cut.jpg", "folder"]
    result = command("reconstruct", *bad, *good, "--out", "out", "--fov", 62)
    assert result.returncode == 1
    assert [line.split(": ")[:2] for line in result.stderr.splitlines()] == [["error", name] for name in bad]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["küche <b>", "küche <b>-2"]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["reconstruct", "missing.png", "--out", "out"], "missing.png"),
        (["reconstruct", SAMPLE, "--out", "out", "--model", "mine.safetensors"], "mine.safetensors"),
        (["reconstruct", SAMPLE, "--out", "out", "--focal", 26], "millimetres"),
        (["reconstruct", SAMPLE, "--out", "out", "--focal", 500, "--fov", 60], "only one"),
        (["evaluate", "nowhere"], "nowhere"),
        (["generate", "--out", "out", "--rooms", 0], "rooms"),
        (["train", "--preset", "huge"], "huge"),
    ],
)
def test_errors_are_one_line_and_leave_nothing(command, tmp_path, arguments, named):
    result = command(*arguments)
    [line] = result.stderr.splitlines()
    assert (result.returncode, named in line, list(tmp_path.iterdir())) == (1, True, [])


def test_the_first_use_offline_says_what_is_needed(command, tmp_path):
    with socket.socket() as unused:  # bound but not listening, so every connection is refused
        unused.bind(("127.0.0.1", 0))
        result = command(
            "demo", HF_HUB_CACHE=str(tmp_path / "cache"), HF_ENDPOINT=f"http://127.0.0.1:{unused.getsockname()[1]}"
        )
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert "facebook/dinov2-small" in line
    assert not (tmp_path / "out").exists()


def test_saved_volumes_score_as_the_model_does(command, tmp_path):
    assert command("generate", "--out", "truth", "--rooms", 1, "--views", 1, "--benchmark-layout").returncode == 0
    command("reconstruct", "truth/room00000/rgb_0000.png", "--out", "out", "--camera", "front3d", "--volumes")
    (tmp_path / "predicted/room00000").mkdir(parents=True)
    for path in (tmp_path / "out/rgb_0000").glob("*.npz"):
        path.rename(tmp_path / "predicted/room00000" / path.name.replace("rgb_", ""))
    own, stored, perfect = (
        json.loads(command("evaluate", "truth", "--json", *more).stdout)
        for more in ([], ["--predictions", "predicted"], ["--predictions", "truth"])
    )
    assert 0 < own["prq"] == pytest.approx(stored["prq"])
    assert (perfect["prq"], perfect["rsq"], perfect["rrq"], perfect["frames"]) == (100, 100, 100, 1)


def test_train_writes_a_model_and_resumes(command, tmp_path):
    arguments = ["train", "--preset", "toy", "--image-steps", 2, "--volume-steps", 1]
    assert command(*arguments).returncode == 0
    checkpoint = tmp_path / "runs/toy/image.pt"
    written = checkpoint.stat().st_mtime_ns
    assert command(*arguments[:-1], 2).returncode == 0
    assert checkpoint.stat().st_mtime_ns == written
    assert command("reconstruct", SAMPLE, "--out", "out", "--model", "runs/toy/model.safetensors").returncode == 0


def test_settings_as_windows_saves_them(tmp_path):
    (tmp_path / "settings.ini").write_bytes('\ufeff[uni3d]\r\ndata = "100% mine"  ; a comment\r\n'.encode())
    assert read_settings(tmp_path).data == tmp_path.resolve() / "100% mine"
    (tmp_path / "settings.ini").write_bytes(b"# as old Macs end lines\r[uni3d]\rdevice = cpu\r")
    assert read_settings(tmp_path).device == "cpu"
    (tmp_path / "settings.ini").write_text("[uni3d]\ndevise = cpu")
    with pytest.raises(InputError, match="devise"):
        read_settings(tmp_path)
    with pytest.raises(InputError, match="abacus"):
        choose_device("abacus")


def test_pictures_that_are_not_rooms_are_marked_unreliable(command, tmp_path):
    pictures = {
        "face": samples.astronaut(),
        "outdoors": samples.rocket(),
        "blank": np.full((240, 320, 3), 200, np.uint8),
    }
    for name, pixels in pictures.items():
        Image.fromarray(pixels).save(tmp_path / f"{name}.png")
    result = command("reconstruct", ".", SAMPLE, "--out", "out", "--fov", 60)
    assert (result.returncode, result.stderr.count("unreliable")) == (0, 3)
    for name in (*pictures, "sample"):
        warnings = json.loads((tmp_path / "out" / name / "scene.json").read_text())["warnings"]
        assert any("unreliable" in warning for warning in warnings) == (name != "sample")
