"""Failed, stopped and repeated writes."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import uni3d
from uni3d.basics.files import InputError
from uni3d.basics.results import writing_folder
from uni3d.data.generated import SetPlan, generate, save_generated
from uni3d.training.image_stage import TokenCache
from uni3d.use.cli import app
from uni3d.use.reconstruct import SAMPLE


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def save(folder, text, names="abc"):
    with writing_folder(folder) as partial:
        for name in names:
            (partial / name).write_text(text)


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError("No space left on device")])
@pytest.mark.parametrize(("call", "count"), [("fsync", 5), ("replace", 6)])
def test_a_fault_at_any_step_leaves_the_earlier_result(fault, call, count, tmp_path, monkeypatch):
    save(tmp_path, "old")
    before, real = contents(tmp_path), getattr(os, call)
    for failing in range(count):
        calls = iter(range(99))

        def sometimes(*arguments, calls=calls, failing=failing):
            if next(calls) == failing:
                raise fault
            return real(*arguments)

        with monkeypatch.context() as patch, pytest.raises(type(fault)):
            patch.setattr(os, call, sometimes)
            save(tmp_path, "new", "abcd")
        assert contents(tmp_path) == before
        assert len(list(tmp_path.iterdir())) == len(before)


def test_a_kill_while_writing_leaves_the_earlier_result(tmp_path):
    save(tmp_path, "old")
    before = contents(tmp_path)
    program = "import os, sys\nfrom uni3d.basics.results import writing_folder\n"
    program += "with writing_folder(sys.argv[1]) as partial:\n    (partial / 'a').write_text('ne')\n    os._exit(9)"
    assert subprocess.run([sys.executable, "-c", program, tmp_path]).returncode == 9
    assert contents(tmp_path) == before
    save(tmp_path, "new")
    assert (tmp_path / "a").read_text() == "new"


def test_a_users_file_is_never_replaced(scene, tmp_path):
    (tmp_path / "depth.png").write_text("my sensor's")
    with pytest.raises(InputError, match=r"depth\.png: is not as uni3d wrote it"):
        scene.save(tmp_path)
    assert contents(tmp_path) == {"depth.png": b"my sensor's"}
    (tmp_path / "room00000").mkdir()
    with pytest.raises(InputError, match="room00000: is there already"):
        generate(tmp_path, SetPlan(rooms=1))


def test_one_stem_in_two_commands(tmp_path, monkeypatch):
    def run(*images):
        result = CliRunner().invoke(app, ["reconstruct", *images, "--out", "out", "--fov", "62"])
        return [Path(line.partition(":")[0]).name for line in result.stdout.splitlines()]

    monkeypatch.chdir(tmp_path)
    for folder in "ab":
        Path(folder).mkdir()
    shutil.copy(SAMPLE, "a/room.jpg")
    Image.open(SAMPLE).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save("b/room.png")
    assert run("a/room.jpg") + run("b") == ["room", "room-2"]
    Path("out/room/scene.glb").write_text("edited")
    assert run("b/*.png", "a") == ["room-2", "room-3"]
    assert Path("out/room/scene.glb").read_text() == "edited"


def test_an_evaluation_resumes_unless_something_changed(frame, model, progress, tmp_path, monkeypatch):
    for number in range(3):
        own = replace(frame, image=replace(frame.image, depth=frame.image.depth * (1 + number / 9)))
        save_generated(tmp_path / f"set/house/frame_{number}.npz", own if number else frame)
    real, calls = model.full_size, []

    def run(stop_at=None):
        def counted(*arguments):
            calls.append(1)
            if len(calls) == stop_at:
                raise KeyboardInterrupt
            return real(*arguments)

        calls.clear()
        monkeypatch.setattr(model, "full_size", counted)
        return json.dumps(uni3d.evaluate(tmp_path / "set", model).summary()), len(calls)

    with pytest.raises(KeyboardInterrupt):
        run(stop_at=3)
    resumed, work = run()
    assert (work, list(progress.iterdir())) == (1, [])
    with pytest.raises(KeyboardInterrupt):
        run(stop_at=2)
    os.utime(tmp_path / "set/house/frame_0.npz", (1, 1))
    assert run() == (resumed, 3)


def test_a_token_cache_is_shared_and_mends_itself(tmp_path):
    cache, pixels = TokenCache(tmp_path, lambda batch: batch.float()), np.full((64, 64, 3), 7, np.uint8)
    with ThreadPoolExecutor(4) as pool:
        assert all((each == 7).all() for each in pool.map(cache.tokens, [pixels] * 8, [torch.device("cpu")] * 8))
    [entry] = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:200])
    assert (cache.tokens(pixels, torch.device("cpu")) == 7).all()
    assert entry.stat().st_size > 200
