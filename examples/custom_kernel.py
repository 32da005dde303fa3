"""Find each point's nearest centre by L1 distance, with a custom kernel that never materializes the differences."""

import argparse
import functools
import timeit

import torch

import uopc.kernel as uk


@uk.define(out=lambda points, centres: points.new_empty(points.shape[0], centres.shape[1]))
def l1_distances(points, centres, distances):
    """Compute `distances`. `centres` has one centre per column, so loads along `j` are contiguous."""
    for i in uk.range(points.shape[0], "point"):
        for j in uk.range(centres.shape[1], "centre"):
            distances[i, j] = uk.sum(abs(points[i, k] - centres[k, j]) for k in uk.range(points.shape[1], "feature"))


def apply_register_tiling(schedule: uk.Schedule) -> uk.Schedule:
    """Tile the loops so that each loaded vector of centres is reused for four points."""
    schedule = schedule.tile(["point", "centre"], [4, 32], ["row", "column"]).split("column", 16, "lane")
    return schedule.upcast("row", "unroll").upcast("column", "unroll").upcast("lane").parallel("point")


tiled_distances = l1_distances.scheduled(apply_register_tiling)


@torch.compile(backend="uopc", fullgraph=True)
def find_nearest(points: torch.Tensor, centres: torch.Tensor) -> torch.Tensor:
    return tiled_distances(points, centres.T.contiguous()).argmin(1)


def find_nearest_in_eager(points: torch.Tensor, centres: torch.Tensor) -> torch.Tensor:
    return torch.cdist(points, centres, p=1).argmin(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=10_000)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    # Sums of small integers are exact, so the summation order cannot change the argmin.
    points = torch.randint(256, (arguments.points, 64)).float()
    centres = torch.randint(256, (256, 64)).float()

    print(tiled_distances.explain(points, centres.T.contiguous()), end="\n\n")
    torch.testing.assert_close(find_nearest(points, centres), find_nearest_in_eager(points, centres))
    print("The nearest centres match eager's.")
    for name, function in (("uopc", find_nearest), ("eager", find_nearest_in_eager)):
        durations = timeit.repeat(functools.partial(function, points, centres), number=1, repeat=5)
        print(f"{name:6}{min(durations) * 1e3:8.2f} ms")


if __name__ == "__main__":
    main()
