"""DDP, FSDP2 and tensor parallelism in two real processes. Each trains one model eagerly and one compiled."""

import os
import subprocess
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import uopc

WIDTH = 523


def test_distributed_training_matches_eager(tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    commands = ([sys.executable, __file__, str(rank), (tmp_path / "store").as_uri()] for rank in range(2))
    ranks = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x):
        return self.norm(x + nn.functional.gelu(self.linear(x)))


def apply_ddp(model, compile_module):
    return compile_module(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))  # One bucket for each layer.


def apply_fsdp2(model, compile_module):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (2,))
    for index, layer in enumerate(model):
        model[index] = fully_shard(compile_module(layer), mesh=mesh)
    return fully_shard(model, mesh=mesh)


def compute_losses(distribute, compile_module):
    torch.manual_seed(0)
    torch.compiler.reset()
    model = distribute(nn.Sequential(Layer(), Layer()), compile_module)
    optimizer, history = torch.optim.SGD(model.parameters(), lr=0.5), []
    torch.manual_seed(1 + dist.get_rank())
    x, target = torch.randn(2, 8, WIDTH)
    for _ in range(4):
        history.append((model(x) - target).square().mean())
        history[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return torch.stack([*history, (model(x) - target).square().mean()])


class Block(nn.Module):
    def __init__(self, width=67):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def build_tensor_parallel(mesh, compile_module):
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    return compile_module(parallelize_module(Block(), mesh, plan)), torch.randn(3, 4, 67)


def build_sequence_parallel(mesh, compile_module):
    plan = {
        "norm": SequenceParallel(),
        "up": ColwiseParallel(input_layouts=Shard(1)),
        "down": RowwiseParallel(output_layouts=Shard(1)),
    }
    return compile_module(parallelize_module(Block(), mesh, plan)), torch.randn(2, 3, 4, 67)[dist.get_rank()]


def build_compiled_then_eager_parallel(mesh, compile_module):
    """The compiled layer's gradient comes from a collective that has not been waited for."""
    plan = {"0": ColwiseParallel(input_layouts=Shard(0)), "1": RowwiseParallel(output_layouts=Shard(0))}
    parallel = parallelize_module(nn.Sequential(nn.Linear(67, 134), nn.Linear(134, 67)), mesh, plan)
    return nn.Sequential(compile_module(Block()), parallel), torch.randn(2, 4, 67)[dist.get_rank()]


def compute_losses_and_gradients(build, compile_module):
    torch.manual_seed(0)
    torch.compiler.reset()
    model, x = build(dist.init_device_mesh("cpu", (2,)), compile_module)
    optimizer, history = torch.optim.SGD(model.parameters(), lr=0.5), []
    x.requires_grad_()
    for _ in range(3):
        loss = (model(x) - 1).square().mean()
        gradients = torch.autograd.grad(loss, [x, *model.parameters()])
        history.append(
            [loss, *(gradient.full_tensor() if isinstance(gradient, DTensor) else gradient for gradient in gradients)]
        )
        assert all(gradient.any() for gradient in history[-1])
        for parameter, gradient in zip(model.parameters(), gradients[1:], strict=True):
            parameter.grad = gradient
        optimizer.step()
    return history


def run_collectives(x):
    from torch.distributed import _functional_collectives as functional

    doubled = x * 2
    total = functional.all_reduce(doubled, "sum", dist.group.WORLD)
    dist.all_reduce(x)
    return total.sin() + doubled + x


def main(rank, store):
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    for distribute in (apply_ddp, apply_fsdp2):
        before = uopc.statistics().kernels
        expected = compute_losses(distribute, lambda module: module)
        torch.testing.assert_close(
            compute_losses(distribute, lambda module: torch.compile(module, backend="uopc")), expected
        )
        assert expected[-1] < expected[0]
        assert uopc.statistics().kernels > before, distribute.__name__
    for build in (build_tensor_parallel, build_sequence_parallel, build_compiled_then_eager_parallel):
        before = uopc.statistics().kernels
        actual = compute_losses_and_gradients(
            build, lambda module: torch.compile(module, backend="uopc", fullgraph=True)
        )
        torch.testing.assert_close(actual, compute_losses_and_gradients(build, lambda module: module))
        assert uopc.statistics().kernels > before, build.__name__
    x = torch.randn(5, 67)
    compiled = torch.compile(run_collectives, backend="uopc", fullgraph=True)
    torch.testing.assert_close(compiled(x.clone()), run_collectives(x.clone()))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
