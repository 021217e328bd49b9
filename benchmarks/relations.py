"""Time support, collisions and optimisation on two threads, for a full room and for a hall of 2,000 objects."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from uni3d.data.scene_writer import write_room
from uni3d.geometry.camera import upright_pose
from uni3d.relations.collisions import box_collisions, mesh_collisions
from uni3d.relations.dense_rooms import boxes_only, dense_room, noised
from uni3d.relations.heuristic import paper_support
from uni3d.relations.optimiser import optimise
from uni3d.relations.paper_optimiser import paper_optimise
from uni3d.relations.support import contact_support
from uni3d.scene.records import Layout, Room


def report(title: str, work: Callable[[Room], object], rooms: list[Room]) -> None:
    work(rooms[0])
    times = []
    for room in rooms:
        start = time.perf_counter()
        work(room)
        times.append(1000 * (time.perf_counter() - start))
    print(f"{title:58} median {statistics.median(times):8.1f} ms, worst {max(times):8.1f} ms of {len(times)}")


def rooms_of(size: int, count: int) -> list[Room]:
    """Noised rooms, cut to exactly `size` objects."""
    full = (room for room in map(dense_room, range(1000, 2000)) if len(room.objects) >= size)
    return [
        noised(replace(room, objects=room.objects[:size]), np.random.default_rng(seed))
        for seed, room in zip(range(count), full, strict=False)
    ]


def hall(rooms: list[Room], side: int) -> Room:
    """Their boxes, on a grid of side x side cells of 6 m."""
    cells = [(rooms[(x + y) % len(rooms)], upright_pose(6 * x, 6 * y)) for x, y in np.ndindex(side, side)]
    objects = [item.moved(pose) for room, pose in cells for item in boxes_only(room).objects][:2000]
    floor = (6 * side + 3) * np.array([(0, 0), (1, 0), (1, 1), (0, 1.0)])
    return Room([replace(item, id=number) for number, item in enumerate(objects)], layout=Layout(floor, 3.1))


def command_line(path: Path, room: Room) -> None:
    subprocess.run(
        [Path(sys.executable).with_name("uni3d"), "relations", path, "--json"], check=True, capture_output=True
    )


def main() -> None:
    torch.set_num_threads(2)
    meshed = rooms_of(25, 7)
    boxes = list(map(boxes_only, meshed))
    for title, rooms in (("25 boxes", boxes), ("2,000 boxes", [hall(meshed, 9)] * 3)):
        report(
            f"{title}: contact support and box collisions",
            lambda room: (contact_support(room), box_collisions(room)),
            rooms,
        )
        report(f"{title}: the paper's heuristic", paper_support, rooms)
        report(f"{title}: optimise", lambda room: optimise([room]), rooms)
        with tempfile.TemporaryDirectory() as folder:
            path = write_room(rooms[0], Path(folder) / "scene.json")
            report(f"{title}: `uni3d relations`, from a cold start", partial(command_line, path), rooms[:3])
    report("25 boxes: the paper's optimisation", lambda room: paper_optimise([room]), boxes)
    report("25 meshes: contact support", contact_support, meshed)
    report("25 meshes: mesh collisions", mesh_collisions, meshed)
    report("25 meshes: optimise", lambda room: optimise([room]), meshed)


if __name__ == "__main__":
    main()
