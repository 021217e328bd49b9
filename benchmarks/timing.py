"""What the benchmarks share."""

import os
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

TEST_DATA = Path(os.environ.get("UNI3D_TEST_DATA", Path(__file__).parents[2] / "shared"))
HOUSE = TEST_DATA / "real/front3d/70f7c6c1-c48f-4106-bcef-40b80b84bbad"


def seconds(work: Callable[..., object], *arguments: object, **options: object) -> float:
    start = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - start


def in_turns(*works: Callable[[], object], rounds: int = 7) -> list[float]:
    """Each one's median seconds, warm. They take turns, so that a machine's drift meets them alike."""
    times = [[seconds(work) for work in works] for _ in range(rounds + 1)]
    return [statistics.median(own) for own in zip(*times[1:], strict=True)]


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def report(title: str, times: list[float]) -> None:
    print(
        f"{title:44} median {statistics.median(times):.2f} s, worst {max(times):.2f} s of {len(times)}; "
        f"peak so far {peak_gigabytes():.2f} GB"
    )
