"""Draws shapes, layouts and dtypes for functions that reach every GPU schedule, and compares each with eager."""

import math
import random

import torch
import torch.nn.functional as F

from tests.codegen.targets.gpu.emulation import emulate_gpu
from tests.support import check

from .harness import FuzzFailure

EXTENTS = (1, 2, 3, 8, 10, 16, 17, 24, 33, 64, 67, 128, 197, 256, 768, 1003, 1024, 4096, 5000, 20_000, 50_257, 300_000)
DTYPES = (torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.float64)
FUNCTIONS = {
    "pointwise": lambda x, y, d: (x * y + x.narrow(d, 0, 1)).relu(),
    "copy": lambda x, y, d: x.movedim(d, 0).contiguous(),
    "shifted": lambda x, y, d: (x + y.flip(d)).roll(1, d),
    "cat": lambda x, y, d: torch.cat((x, y.narrow(d, 0, 1), y), d),
    "max": lambda x, y, d: (x.max(d), y.amin(), x.argmin()),
    "mean": lambda x, y, d: (x * y).float().mean(d),
    "all but one": lambda x, y, d: torch.var_mean(
        x.float(), [k for k in range(x.ndim) if k != d] or None, correction=0
    ),
    "two ways": lambda x, y, d: (x.amax(d), x.amax(d - 1), x - x.amax(d, keepdim=True)),
    "softmax": lambda x, y, d: (x.softmax(d), y.log_softmax(d)),
    "scan": lambda x, y, d: ((x > 0).cumsum(d), y.cummax(d)[0]),
    "gather": lambda x, y, d: x.gather(d, (y > 0).long() * (x.shape[d] - 1)),
    "scatter": lambda x, y, d: (x > 0).int().scatter_add(d, (y > 0).long() * (x.shape[d] - 1), (y > 1).int()),
    "pool": lambda x, y, d: F.max_pool2d(torch.atleast_3d(x), 3, 1, 1),
    "norm backward": lambda x, y, d: F.layer_norm(x, x.shape[-1:], y[(0,) * (y.ndim - 1)].clone()),
}


def run_case(seed, device, max_elements):
    rng = random.Random(seed)
    name, dtype, rank = rng.choice(list(FUNCTIONS)), rng.choice(DTYPES), rng.randint(1, 4)
    dim, dynamic, compiled = rng.randrange(rank), rng.random() < 0.3, None
    orders = [rng.sample(range(rank), rank) if rng.random() < 0.3 else list(range(rank)) for _ in range(2)]
    torch.manual_seed(seed)
    for _ in range(3 if dynamic else 1):
        while math.prod(shape := rng.choices(EXTENTS[1:] if dynamic else EXTENTS, k=rank)) > max_elements:
            pass
        tensors = []
        for order in orders:
            offset = 1 if rng.random() < 0.1 else 0
            flat = torch.randn(math.prod(shape) + 1, device=device).to(dtype)[offset:][: math.prod(shape)]
            tensors.append(flat.view([shape[k] for k in order]).permute([order.index(k) for k in range(rank)]))
        backward = "backward" in name
        try:
            args = (*(tensor.requires_grad_(backward) for tensor in tensors), dim)
            compiled = check(
                FUNCTIONS[name], *args, backward=backward, compiled=compiled, dynamic=dynamic, fallbacks=None
            )
        except Exception as error:
            raise FuzzFailure(f"{name} {shape} {orders} {dtype} {dim=} {dynamic=}: {str(error)[:400]!r}") from error


def add_arguments(parser):
    default = None if torch.cuda.is_available() else "cuda:sm_90"
    parser.add_argument("--emulate", metavar="TARGET", default=default, help="emulate this GPU on the CPU")


def run_seed(seed, emulate=None):
    if emulate:
        with emulate_gpu(emulate):
            run_case(seed, "cpu", 1 << 20)
    else:
        run_case(seed, "cuda", 1 << 24)
