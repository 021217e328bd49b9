import json
from dataclasses import replace

import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st

from uni3d import InputError, read_room, write_room
from uni3d.data.catalogue import Stock
from uni3d.geometry.camera import upright_pose
from uni3d.relations.dense_rooms import dense_room
from uni3d.relations.heuristic import hard_cases, support_tree
from uni3d.relations.matching_sets import matching_sets
from uni3d.relations.statistics import Statistics, plot_counts, plot_links, read_rooms
from uni3d.relations.support import contact_support


def box(name, centre, lengths, parent=None, model="wayfair.A"):
    """As R3DS has it: the second axis is up, and the front is minus the third."""
    obb = {"centroid": centre, "axesLengths": lengths, "normalizedAxes": [1, 0, 0, 0, 0, 1, 0, -1, 0]}
    pose = {"data": [1, 0, 0, 0, 0, 0, 1, 0, 0, -1, 0, 0, *centre, 1]}
    return {"id": name, "modelId": model, "parentId": parent, "parentIndex": -1, "obb": obb, "transform": pose}


@pytest.fixture
def r3ds(tmp_path):
    """A set in R3DS's layout: a house of two levels, with the camera upstairs in the second of two rooms."""
    elements, regions = [], []
    for level, region, left, kind in ((0, 0, 0, "garage"), (1, 0, -4, "hallway"), (1, 1, 0, "bedroom")):
        name, z = f"{level}_{region}", 3.0 * level
        corners = [[left, 0, z], [left, 3, z], [left + 4, 3, z], [left + 4, 0, z]]  # clockwise
        regions.append({"id": name, "level": level, "type": kind, "height": 2.5, "points": corners})
        elements += [{"id": f"{name}_f", "type": "Floor", "points": corners}]
        elements += [{"id": f"{name}_c", "type": "Ceiling", "points": [corners], "offset": [0, 0, 2.5]}]
        for wall in range(4):
            holes = [{"type": "Window", "poly": [[0.5, 1], [1.5, 1], [1.5, 2], [0.5, 2]]}] * (wall == 1)
            ends = [corners[wall], corners[(wall + 1) % 4]]
            elements.append(
                {"id": f"{name}_{wall}", "type": "Wall", "points": ends, "height": 2.5, "depth": 0.05, "holes": holes}
            )
    objects = [
        box("0", [1, 1, 3.35], [1.2, 0.7, 0.6], "1_1_f", "wayfair.TABLE"),
        box("1", [0.7, 1, 3.9], [0.2, 0.4, 0.2], "0"),
        box("2", [1.3, 1, 3.9], [0.2, 0.4, 0.2], "0"),
        box("3", [-2, 0.04, 4.5], [0.8, 0.6, 0.03], "1_0_3", "3dw.PICTURE"),
    ]
    scene = {"up": {"x": 0, "y": 0, "z": 1}, "unit": 1, "arch": {"ref": "mp3dArch.house_L1"}, "object": objects}
    scene["camera"] = [{"name": "current", "position": {"x": 2, "y": 2, "z": 4.5}}]
    links = [("0", 7), ("1", "8"), ("2", 8), ("2", 7), ("2", 9)]
    document = {"format": "sceneState", "scene": scene, "maskComments": [{"maskId": 5, "comment": "kept"}]}
    document["maskInfos"] = [{"id": "7", "label": "table"}, {"id": 8, "label": "lamp"}, {"id": 9, "label": "lamp"}]
    document["maskObjectAssignments"] = [
        {"objectInstanceId": name, "maskId": mask, "photoId": "p"} for name, mask in links
    ]
    for path, content in {
        "scenes/a.json": document,
        "mp3d_arch/house.arch.json": {"elements": elements, "regions": regions},
    }.items():
        (tmp_path / path).parent.mkdir()
        (tmp_path / path).write_text(json.dumps(content))
    return tmp_path / "scenes/a.json"


def edit(path, change):
    document = json.loads(path.read_text())
    change(document["scene"])
    path.write_text(json.dumps(document))
    return path


def facts(room):
    """Everything that a room says, as words and numbers."""
    words = [room.kind, [(each.id, each.label, each.model, each.supported_by) for each in room.listed()]]
    words += [[(each.id, each.kind, [kind for kind, _ in each.holes]) for each in room.elements]]
    words += [[(each.kind, each.wall) for each in room.layout.openings]]
    arrays = [room.layout.floor, room.layout.height, [(*each.along, *each.up) for each in room.layout.openings]]
    arrays += [each.box.corners() for each in room.objects] + [each.pose for each in room.listed()]
    arrays += [each.points for each in room.elements] + [0 if room.viewpoint is None else room.viewpoint]
    return words, np.concatenate([np.ravel(each) for each in arrays])


def assert_same(first, second):
    assert facts(first)[0] == facts(second)[0]
    assert facts(first)[1] == pytest.approx(facts(second)[1], abs=1e-9)


def test_an_r3ds_scene(r3ds):
    room = read_room(r3ds)
    assert (room.kind, room.layout.height, room.viewpoint.tolist(), len(room.elements)) == (
        "bedroom",
        2.5,
        [2, 2, 1.5],
        12,
    )
    assert [item.label for item in room.objects] == ["table", "lamp", "lamp", "unknown"]
    assert support_tree(room) == contact_support(room) == {"0": "floor", "1": "0", "2": "0", "3": "wall"}
    assert matching_sets(room) == [["1", "2"]]
    table, [window] = room.objects[0].box, room.layout.openings
    assert (table.size.tolist(), table.centre[2], np.linalg.det(table.axes)) == (
        [1.2, 0.6, 0.7],
        pytest.approx(0.35),
        1,
    )
    assert table.axes[:, 1].tolist() == [0, -1, 0]  # its front faces +y
    assert (window.kind, window.along, window.up) == ("window", pytest.approx((2.5, 3.5)), (1, 2))
    assert np.linalg.norm(room.surfaces["wall"].normals(), axis=1).sum() / 2 == pytest.approx(2 * (14 * 2.5 - 1))


def test_a_round_trip_keeps_what_was_read_and_what_was_not(r3ds, tmp_path_factory):
    room, path = read_room(r3ds), tmp_path_factory.mktemp("elsewhere") / "b.json"
    assert_same(read_room(write_room(room, path)), room)
    written, original = json.loads(path.read_text()), json.loads(r3ds.read_text())
    assert all(written[key] == original[key] for key in ("maskComments", "maskInfos", "maskObjectAssignments"))
    assert [each["parentId"] for each in written["scene"]["object"]] == ["1_1_f", "0", "0", "1_0_3"]
    lamp = replace(room.objects[1].moved(upright_pose(0, 0.2, 1.4, 0.3)), label="pendant", supported_by="ceiling")
    changed = replace(room, objects=[room.objects[0], lamp])
    assert_same(read_room(write_room(changed, path)), changed)
    assert json.loads(path.read_text())["scene"]["object"][1]["parentId"] == "1_1_c"


def test_a_generated_room_survives(tmp_path):
    room = dense_room(0, "train", Stock(folder=None))
    again = read_room(write_room(room, tmp_path / "a.json"))
    assert support_tree(again) == {str(name): str(parent) for name, parent in support_tree(room).items()}
    assert again.viewpoint == pytest.approx(room.viewpoint)
    assert np.allclose(*(sorted(hole.up for hole in each.layout.openings) for each in (room, again)))
    assert_same(read_room(write_room(again, tmp_path / "b.json")), again)


def test_y_up_and_centimetres_give_the_same_room(tmp_path):
    path = write_room(hard_cases(), tmp_path / "a.json")
    expected = read_room(path)

    def turned(points, scale=100):
        return (
            (np.reshape(points, (-1, 3)) @ [[1, 0, 0], [0, 0, -1], [0, 1, 0]] * scale)
            .reshape(np.shape(points))
            .tolist()
        )

    def to_y_up(scene):
        scene |= {"up": [0, 1, 0], "unit": 0.01, "arch": {"elements": scene["arch"]["elements"]}}
        for each in scene["arch"]["elements"]:
            each |= {key: turned(each[key]) for key in ("points", "offset") if key in each} | {"height": 260}
        for obb in (each["obb"] for each in scene["object"]):
            obb |= {"centroid": turned(obb["centroid"]), "normalizedAxes": turned(obb["normalizedAxes"], 1)}
            obb["axesLengths"] = [100 * side for side in obb["axesLengths"]]

    room = read_room(edit(path, to_y_up))
    assert room.layout.floor == pytest.approx(expected.layout.floor)
    assert np.allclose(*([item.box.corners() for item in each.objects] for each in (room, expected)))
    assert contact_support(room) == support_tree(expected)
    assert_same(read_room(write_room(room, tmp_path / "b.json")), room)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda scene: scene["object"][0].update(parentId="2"), "cycle: '0' on '2' on '0'"),
        (lambda scene: scene["object"][1].update(parentId="shelf"), "'1' is supported by 'shelf'"),
        (lambda scene: scene["arch"].update(ref="mp3dArch.other_L0"), r"other\.arch\.json"),
        (lambda scene: scene["arch"].update(ref="../../secret"), "not of the form"),
        (lambda scene: scene["object"][2].update(id="1"), "'1' has two meanings"),
        (lambda scene: scene["object"][3]["obb"].update(centroid=[0, float("nan"), 0]), "object '3'.*finite"),
        (lambda scene: scene["object"][3]["obb"].update(normalizedAxes=[1] * 9), "object '3'.*right angles"),
        (lambda scene: scene.update(object=[{}] * 5001), "limit is 5000"),
    ],
)
def test_a_fault_is_named(r3ds, change, named):
    with pytest.raises(InputError, match=f"a.json: .*{named}"):
        read_room(edit(r3ds, change))


def test_any_damage_gives_a_room_or_a_message(r3ds):
    text = write_room(read_room(r3ds), r3ds).read_text()

    @given(
        st.lists(st.integers(0, 99), min_size=2, max_size=7),
        st.sampled_from([None, "", "x", -1, 0, [], {}, [[]], 1e300]),
    )
    def check(route, junk):
        node = document = json.loads(text)
        for choice in [2 * route[0], *route[1:]]:
            if isinstance(node, dict | list) and node:
                holder, key = node, list(node)[choice % len(node)] if isinstance(node, dict) else choice % len(node)
                node = node[key]
        holder[key] = junk
        r3ds.write_text(json.dumps(document))
        try:
            room = read_room(r3ds)
        except InputError as error:
            assert "a.json" in str(error)
        else:
            assert len(contact_support(room)) == len(room.objects)

    check()


def test_an_object_without_a_box_is_reported_until_its_mesh_is_given(r3ds, tmp_path):
    room = read_room(edit(r3ds, lambda scene: scene["object"][0].pop("obb")))
    assert ([item.id for item in room.unplaced], len(room.objects), "'0'" in room.notes[0]) == (["0"], 3, True)
    trimesh.creation.box((1.2, 0.7, 0.6)).export(tmp_path / "TABLE.obj")  # y up, as CAD models are
    room = read_room(r3ds, meshes=tmp_path)
    assert (room.unplaced, room.objects[0].box.size[2]) == ((), pytest.approx(0.7))
    assert contact_support(room) == support_tree(room)


def test_other_tools_files(outside, tmp_path):
    paths = sorted(outside("real/scenestate").glob("*.json"))
    assert len(paths) == 6
    for path in paths:
        room, listed = read_room(path), json.loads(path.read_bytes())["scene"].get("object", [])
        assert (room.objects, len(room.unplaced), bool(room.notes)) == ([], len(listed), bool(listed))
        assert all(item.supported_by is None for item in room.unplaced)
        assert 2.4 < room.layout.height < 3.1
        assert np.ptp(room.surfaces["floor"].vertices[:, 2]) == pytest.approx(0, abs=1e-9)
        assert_same(read_room(write_room(room, tmp_path / "copy.json")), room)
    assert {each.kind for each in room.layout.openings} == {"door", "window"}  # the y-up house


def test_statistics(r3ds, tmp_path):
    edit(write_room(read_room(r3ds), r3ds.with_name("b.json")), lambda scene: scene["object"].pop())
    statistics = Statistics(read_rooms(tmp_path))
    assert list(statistics.table().values()) == [1, 2, 2, 3, 7, 3, 3.5, 2.5, 7, 2]
    assert statistics.links["object"] == {("lamp", "table"): [2, 2]}
    assert statistics.volumes["table"] == pytest.approx([0.504] * 2)
    for plot in (plot_counts, plot_links):
        plot(statistics).savefig(tmp_path / "figure.png")


def test_the_command_goes_by_the_geometry(r3ds, command):
    edit(r3ds, lambda scene: (scene["object"][0].update(parentId="1"), scene["object"][2].pop("obb")))
    r3ds.write_bytes(r3ds.read_text().encode("utf-16"))
    result = command("relations", r3ds, "--json")
    assert json.loads(result.stdout)["supported_by"] == {"0": "floor", "1": "0", "2": None, "3": "wall"}
    assert ("cycle" in result.stderr, "no box" in result.stderr) == (True, True)
    assert json.loads(command("relations", r3ds, "--json", "--method", "paper").stdout)["all_supporters"]["1"] == ["0"]
    assert command("relations", r3ds).stdout.splitlines()[1].split() == ["lamp", "1", "on", "table", "0"]


def test_a_reconstructed_room_has_the_supporters_that_the_command_finds(saved, command):
    stored = {
        str(item["id"]): item["supported_by"] for item in json.loads((saved / "scene.json").read_text())["objects"]
    }
    assert "floor" in stored.values()
    assert json.loads(command("relations", saved / "scene.json", "--json").stdout)["supported_by"] == stored
