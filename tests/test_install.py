"""The package as users get it."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
DEV_ONLY = ["nbdev", "fastcore", "execnb", "pytest", "hypothesis", "transformers", "torchmetrics", "playwright"]


def python(program, *arguments, **options):
    result = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        ("uni3d.use.cli", {"numpy", "torch", "PIL"}),
        ("uni3d.metrics.scores, uni3d.metrics.layouts, uni3d.metrics.detection", {"k3d", "torch", "huggingface_hub"}),
    ],
)
def test_light_imports_stay_light(modules, unwanted):
    assert not unwanted & set(python(f"import sys, {modules}; print(*sys.modules)").split())


def test_the_wheel_runs_offline_and_without_the_dev_extra(tmp_path, scene):
    source = shutil.copytree(ROOT / "uni3d", tmp_path / "source/uni3d", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "NOTICE"):
        shutil.copy(ROOT / name, source.parent)
    wheel = python("from setuptools.build_meta import build_wheel; print(build_wheel('.'))", cwd=source.parent)
    with zipfile.ZipFile(source.parent / wheel.split()[-1]) as archive:
        archive.extractall(tmp_path / "site")
    program = f"""
import socket, sys
sys.modules.update(dict.fromkeys({DEV_ONLY}))
def refuse(*_): raise SystemExit("it went online")
socket.socket.connect = socket.getaddrinfo = refuse
import uni3d.use.cli
assert uni3d.__file__.startswith(sys.argv.pop()), uni3d.__file__
uni3d.use.cli.main()
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    assert "view.html" in python(program, "demo", "--panorama", str(tmp_path / "site"), cwd=tmp_path, env=environment)
    assert {path.name for path in (tmp_path / "site/uni3d/assets").iterdir()} == set(os.listdir(source / "assets"))


def test_a_script_needs_no_main_guard_to_generate_in_parallel(tmp_path):
    script = "from uni3d.data.generated import SetPlan, generate\ngenerate('set', SetPlan(2, 1, 0), None, workers=2)"
    (tmp_path / "script.py").write_text(script)
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=True)
    assert len(list(tmp_path.glob("set/room*/*.npz"))) == 2
