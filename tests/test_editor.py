"""The scene editor: its edits, its files, and real clicks in JupyterLab."""

import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import nbformat
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import uni3d
from uni3d.basics.files import InputError
from uni3d.data.buildings import layout_surfaces
from uni3d.data.scene_state import tree_faults
from uni3d.geometry.camera import transform
from uni3d.geometry.equirect import to_angles
from uni3d.panorama.alignment import Alignment
from uni3d.scene.records import Layout, Room
from uni3d.use.drafts import Draft, Mask, open_draft, save_draft
from uni3d.use.editing import TOP, add, delete, link, move, offered, resize, spot_at, turn, unlink
from uni3d.use.editor import Editor

LAYOUT = Layout(np.array([(-2, -2), (3, -2), (3, 2.5), (-2, 2.5)], float), 2.6)
GREY = np.full((512, 1024, 3), 128, np.uint8)


def patch(rows, columns):
    pixels = np.zeros((256, 512), bool)
    pixels[rows, columns] = True
    return pixels


EMPTY = Draft(
    "grey",
    GREY,
    Alignment((0.1, -0.05), 0.4).rotation,
    Room([], layout_surfaces(LAYOUT), LAYOUT, viewpoint=np.array([0, 0, 1.5])),
    {"1": Mask("table", patch(np.s_[:9], np.s_[:9])), "2": Mask("chair", patch(np.s_[-9:], np.s_[-9:]))},
    {},
)


def place_of(draft, point):
    longitude, latitude = to_angles((point - draft.room.viewpoint) @ draft.to_room)
    return 0.5 + longitude / (2 * np.pi), 0.5 + latitude / np.pi


def put(draft, model, point, mask=None):
    return add(draft, model, spot_at(draft, *place_of(draft, np.array(point))), mask)


def top_of(draft, name):
    return transform(draft.objects[name].box.from_unit_cube, TOP)


@pytest.fixture(scope="module")
def stack():
    """A plant on a microwave on a table."""
    draft = put(EMPTY, "table-0", (1.5, 0.5, 0), "1")
    draft = put(draft, "microwave-0", top_of(draft, "1") + np.array([0.1, 0.1, 0]))
    return put(draft, "plant-1", top_of(draft, "2"))


def test_each_surface_holds_the_side_that_faces_it():
    draft = put(put(put(EMPTY, "chair-0", (1, -1, 0)), "picture-0", (1, 2.5, 1.5)), "plant-1", (-1, 1, 2.6))
    chair, picture, plant = (item.box for item in draft.room.objects)
    assert [item.supported_by for item in draft.room.objects] == ["floor", "wall", "ceiling"]
    assert np.allclose([*chair.centre[:2], chair.corners()[:, 2].min()], (1, -1, 0), atol=1e-4)
    assert np.allclose([picture.corners()[:, 1].max(), plant.corners()[:, 2].max()], (2.5, 2.6), atol=1e-4)
    assert np.allclose(-picture.axes[:, 1], (0, -1, 0), atol=1e-6)  # its front looks into the room
    tilted = turn(draft, "2", 30).objects["2"].box
    assert np.isclose(tilted.corners()[:, 1].max(), 2.5, atol=1e-4)
    assert np.isclose(resize(draft, "2", (1, 0.3, 1)).objects["2"].box.corners()[:, 1].max(), 2.5, atol=1e-4)


def test_a_load_follows_rigidly(stack):
    assert [item.supported_by for item in stack.room.objects] == ["floor", "1", "2"]
    after = turn(move(stack, "1", *place_of(stack, np.array([-1, -1, 0]))), "1", 50)
    change = after.objects["1"].box.from_unit_cube @ np.linalg.inv(stack.objects["1"].box.from_unit_cube)
    assert np.allclose(after.objects["1"].box.centre[:2], -1, atol=1e-4)
    assert np.allclose(after.objects["3"].mesh.vertices, transform(change, stack.objects["3"].mesh.vertices), atol=1e-5)


def test_deleting_takes_the_load_and_leaves_the_pictures_masks(stack):
    assert list(delete(stack, "2").objects) == ["1"]
    assert (list(delete(stack, "1").masks), delete(stack, "1").links) == (["1", "2"], {})


def test_recent_models_come_first():
    draft = put(put(EMPTY, "chair-7", (1, 1, 0)), "chair-3", (1, -1, 0))
    assert offered(draft, "chair")[:3] == ["chair-3", "chair-7", "chair-0"]
    assert len(offered(draft, "chair")) == len(offered(EMPTY, "chair"))


def test_masks_are_linked_many_to_many(stack):
    both = link(stack, "2", "1")
    assert (both.masks["2"].label, sum(name == "1" for _, name in both.links)) == ("table", 2)
    assert ("1", "4") in put(both, "table-1", (-1, -1, 0), "1").links
    with pytest.raises(InputError, match="belongs to a table"):
        link(both, "1", "3")


@pytest.mark.parametrize("size", [(0, 1, 1), (1, 1), (np.nan, 1, 1), (1e9, 1, 1)])
def test_a_bad_size_is_refused(stack, size):
    with pytest.raises(InputError, match="three lengths"):
        resize(stack, "1", size)


EDITS = st.tuples(st.integers(0, 6), st.integers(0, 9), st.floats(0, 1), st.floats(0.2, 0.9))


@given(st.lists(EDITS, max_size=8))
def test_any_edits_leave_a_tree_that_reopens_whole(stack, tmp_path_factory, edits):
    draft = stack
    for kind, number, x, y in edits:
        name = list(draft.objects)[number % len(draft.objects)] if draft.objects else None
        if kind < 2 or name is None:
            draft = add(draft, f"stool-{number}", spot_at(draft, x, y), str(1 + kind % 2))
        else:
            edit = (
                (move, x, y),
                (turn, 360 * x),
                (resize, (0.1 + x, y, 0.5)),
                (delete,),
                (lambda d, n: unlink(d, "1", n),),
            )
            draft = edit[kind - 2][0](draft, name, *edit[kind - 2][1:])
    again = open_draft(save_draft(draft, tmp_path_factory.mktemp("draft") / "scene.json"), GREY)
    assert not list(tree_faults({name: item.supported_by for name, item in draft.objects.items()}))
    assert (again.links.keys(), again.objects.keys()) == (draft.links.keys(), draft.objects.keys())
    assert np.allclose(again.to_room, draft.to_room)
    assert all(np.array_equal(again.masks[name].pixels, mask.pixels) for name, mask in draft.masks.items())
    for name, item in draft.objects.items():
        other = again.objects[name]
        assert (other.label, other.model, other.supported_by) == (item.label, item.model, item.supported_by)
        assert np.allclose(other.mesh.vertices, item.mesh.vertices, atol=1e-5)


def test_what_the_editor_does_not_know_is_kept(stack, tmp_path):
    document = json.loads(save_draft(stack, tmp_path / "scene.json").read_text())
    document["maskComments"], document["maskInfos"][0]["note"] = ["odd"], "kept"
    document["scene"]["object"][0]["modelId"] = "wayfair.ABC"
    (tmp_path / "scene.json").write_text(json.dumps(document))
    after = json.loads(
        save_draft(turn(open_draft(tmp_path / "scene.json", GREY), "1", 90), tmp_path / "b.json").read_text()
    )
    assert (after["maskComments"], after["maskInfos"]) == (["odd"], document["maskInfos"])
    assert after["scene"]["object"][0]["modelId"] == "wayfair.ABC"


def test_saving_never_replaces_a_file_that_was_not_opened(stack, tmp_path):
    editor, theirs = Editor(stack), tmp_path / "<b>.json"
    theirs.write_text("mine")
    editor.file.value = str(theirs)
    for action in (editor.reopen, editor.save):
        editor.act(action)
        assert "&lt;b&gt;.json" in editor.status.value
    assert (theirs.read_text(), editor.draft) == ("mine", stack)


def test_a_label_stays_text(stack):
    marked = replace(stack.room, objects=[replace(stack.objects["1"], label="<img src=x>")])
    assert "<img" not in Editor(replace(stack, room=marked)).tree.value


@pytest.fixture
def lab(tmp_path):
    """The address of a JupyterLab of our own, on a notebook that shows the editor."""
    source = (
        "import uni3d\nfrom uni3d.use.panorama import SAMPLE\n"
        "uni3d.edit(uni3d.understand_panorama(SAMPLE, device='cpu'), empty=True)"
    )
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(
        nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)], metadata=kernel), tmp_path / "a.ipynb"
    )
    private = {f"JUPYTER_{name}_DIR": str(tmp_path / name) for name in ("RUNTIME", "CONFIG", "DATA")}
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--LabApp.extension_manager=readonly"]
    options += ["--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    with subprocess.Popen(
        [Path(sys.executable).with_name("jupyter-lab"), *options], cwd=tmp_path, env=os.environ | private
    ) as server:
        try:
            while not (found := list(tmp_path.glob("RUNTIME/jpserver-*-open.html"))) and server.poll() is None:
                time.sleep(0.2)
            assert found
            about = json.loads(next(tmp_path.glob("RUNTIME/jpserver-*.json")).read_text())
            yield f"{about['url']}lab/tree/a.ipynb?token={about['token']}"
        finally:
            server.terminate()


def test_real_clicks_in_jupyterlab(browser, lab, tmp_path):
    from playwright.sync_api import expect

    page = browser.new_page(viewport={"width": 1500, "height": 1500})
    page.set_default_timeout(90_000)

    def click(picture, x, y):
        box = (image := page.get_by_alt_text(picture, exact=True)).bounding_box()
        image.click(position={"x": x * box["width"], "y": y * box["height"]})

    def press(name):
        page.locator(".jp-OutputArea").get_by_role("button", name=name, exact=True).click()

    def wait_for(text):
        page.get_by_text(text).first.wait_for()

    page.goto(lab)
    wait_for("| Idle")
    page.locator(".jp-Notebook .cm-content").first.click()
    page.keyboard.press("Control+Enter")
    wait_for("Click a mask or any point")
    page.wait_for_function("document.querySelector('img[alt=panorama]')?.naturalWidth > 0")
    click("panorama", 0.52, 0.76)
    wait_for("Pick a model to put on the floor")
    click("models", 0.2, 0.2)
    wait_for("bed 1 on floor")
    click("panorama", 0.52, 0.7)
    wait_for("Pick a model to put on the bed")
    page.get_by_label("Class").select_option("cushion")
    click("models", 0.05, 0.2)
    wait_for("cushion 2 on bed 1")
    press("Delete")
    expect(page.get_by_text("cushion 2 on bed 1")).to_have_count(0, timeout=60_000)
    press("Undo")
    wait_for("cushion 2 on bed 1")
    press("Move")
    click("panorama", 0.1, 0.85)
    wait_for("cushion 2 on floor")
    press("Save")
    wait_for("Saved panorama.scene.json")
    press("3D")
    page.locator(".jp-OutputArea canvas").first.wait_for()
    saved = uni3d.read_room(tmp_path / "panorama.scene.json").objects
    assert [(item.model, item.supported_by) for item in saved] == [("bed-1", "floor"), ("cushion-0", "floor")]
