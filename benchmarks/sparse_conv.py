"""A 3 x 3 x 3 convolution on one room's surface voxels: the tuned kernel beside plain torch."""

import timeit
from collections.abc import Callable

import torch
import torch.nn.functional as F

from uni3d.data.catalogue import Stock
from uni3d.data.views import room_frames
from uni3d.model.kernels import tiled_convolve, tiled_correlate
from uni3d.model.sparse import Sites
from uni3d.model.sparse_layers import gather_convolve, gather_correlate


def milliseconds(work: Callable[[], object]) -> float:
    return sorted(timeit.repeat(work, number=1, repeat=9))[4] * 1000


def time_width(table: torch.Tensor, channels: int) -> None:
    features, kernel = torch.randn(len(table), channels), torch.randn(27, channels, channels)

    def time_path(name: str, convolve: Callable[..., object], correlate: Callable[..., object]) -> None:
        forward = milliseconds(lambda: convolve(features, table, kernel))
        both = 2 * forward + milliseconds(
            lambda: correlate(features, table, features)
        )  # the input's gradient is a convolution
        print(f"{channels} channels, {name:11} forward {forward:5.1f} ms, with both gradients {both:6.1f} ms")

    time_path("tuned", tiled_convolve, tiled_correlate)
    time_path("plain torch", gather_convolve, gather_correlate)


def main() -> None:
    torch.set_num_threads(2)
    volume = next(room_frames(1, Stock(folder=None), lived_in=False)).volume
    sites = Sites.of(F.pad(torch.from_numpy(volume.coords[volume.distance < 3]), (1, 0)), samples=1)
    print(
        f"{len(sites):,} voxels; neighbour table {milliseconds(lambda: Sites(sites.keys, 1).neighbours(-1, 3)):.1f} ms"
    )
    for channels in (16, 32):
        time_width(sites.neighbours(-1, 3), channels)


if __name__ == "__main__":
    main()
