"""Train a convolutional network and a GPT with one seed, and compare uopc's loss curve with eager's.

The reference deviation is that of eager from itself with another thread count.
"""

import argparse
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.suites.steps import Gpt, compute_next_token_loss

Task = tuple[nn.Module, Callable[..., Tensor], Callable[[], tuple[Tensor, ...]]]


def build_image_task() -> Task:
    """Return an image classification task in which each class is a fixed pattern plus noise."""
    sizes = ((3, 32, 1), (32, 32, 1), (32, 64, 2), (64, 64, 1))
    stages = ((nn.Conv2d(a, b, 3, stride, 1, bias=False), nn.BatchNorm2d(b), nn.ReLU()) for a, b, stride in sizes)
    layers = (
        *(layer for stage in stages for layer in stage),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(256, 10),
    )
    patterns = torch.randn(10, 3, 16, 16)

    def sample_batch() -> tuple[Tensor, ...]:
        labels = torch.randint(10, (16,))
        return patterns[labels] + 2 * torch.randn(16, 3, 16, 16), labels

    return nn.Sequential(*layers), lambda model, x, labels: F.cross_entropy(model(x), labels), sample_batch


def build_text_task() -> Task:
    """Return a language modelling task in which each sequence counts up with its own stride."""

    def sample_batch() -> tuple[Tensor, ...]:
        ids = (torch.randint(100, (4, 1)) + torch.randint(1, 4, (4, 1)) * torch.arange(193)) % 100
        return ids[:, :-1].contiguous(), ids[:, 1:].contiguous()

    return Gpt(100, 192, width=128, layers=2, dropout=0.1), compute_next_token_loss, sample_batch


def record_loss_curve(task: Callable[[], Task], steps: int, threads: int, compile_level: int) -> Tensor:
    """Return the loss of each step. `compile_level` is 0 for eager, 1 to compile the model, 2 for the optimizer too."""
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    model, compute_loss, sample_batch = task()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    update = optimizer.step
    if compile_level >= 1:
        compute_loss = torch.compile(compute_loss, backend="uopc")
    if compile_level >= 2:
        update = torch.compile(update, backend="uopc")
    losses = []
    for _ in range(steps):
        loss = compute_loss(model, *sample_batch())
        loss.backward()
        update()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses, dtype=torch.float64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps, threads = parser.parse_args().steps, max(torch.get_num_threads(), 2)
    for task_name, task in (("images", build_image_task), ("text", build_text_task)):
        eager = record_loss_curve(task, steps, threads, 0)
        print(f"{task_name}: eager's loss goes from {eager[0]:.3f} to {eager[-1]:.3f}")
        for name, *settings in (("eager, one thread", 1, 0), ("uopc", threads, 1), ("and its optimizer", threads, 2)):
            deviations = (record_loss_curve(task, steps, *settings) - eager).abs()
            print(f"  {name:18} mean deviation {deviations.mean():.1e}, largest {deviations.max():.1e}", flush=True)


if __name__ == "__main__":
    main()
