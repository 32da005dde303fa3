"""Views, concatenation, padding and writes through views."""

import torch
import torch.nn.functional as F

from tests.operator_cases import check_case, draw_integers, draw_normal, parametrize_cases
from tests.support import check

X = draw_normal(3, 5, 67)


def write_through_views(x, y):
    x = x.clone()
    x[1] = y
    x[:, 1:4, ::3] *= 2
    x.diagonal(1, 1, 2).add_(y[:, 0])
    return x


TABLE = {
    "diagonal": (lambda x: (x.diagonal(2, 1, 2) * 2, x.diagonal(-1, 2, 0) + 1), X),
    "unfold": (lambda x: x.unfold(2, 5, 2) * 2, X),
    "slices": (lambda x: x[1, 1:, 3:60:4] * x[-1, :-1, :1], X),
    "cat": (lambda x, n: torch.cat([x, n, x[:, :0], x[:, :1].sin()], 1), X, draw_integers(9, 3, 2, 67)),
    "rotary": (lambda x: x * torch.cat([-x[..., 33:], x[..., :33]], -1), X),
    "stack": (lambda x: (torch.stack([x, x * 2], -1).flatten(-2), torch.stack([x[0], x[1], x[2]], 1) + 1), X),
    "constant pad": (lambda x: F.pad(x, (2, -3, 0, 1), value=1.5), X),
    "reflection pad": (lambda x: F.pad(x, (3, 2, 4, 1), "reflect"), X),
    "replication pad": (lambda x: F.pad(x, (3, -2, 0, 2), "replicate"), X),
    "circular pad": (lambda x: F.pad(x, (3, 2), "circular"), X),
    "flip": (lambda x: x.flip(0, 2), X),
    "roll": (lambda x: (x.roll((2, -70), (1, 2)), x.roll(9)), X),
    "repeat": (lambda x: x.repeat(2, 1, 3, 2), X),
    "written through views": (write_through_views, X, draw_normal(5, 67)),
}


@parametrize_cases(TABLE)
def test_matches_eager(case, variant):
    check_case(case, variant)


def test_a_cat_of_narrow_inputs_is_one_kernel():
    def concatenate_columns(a, b):
        return torch.cat([a[:, :1] - b[:, :1], a[:, 1:3] * 2, b[:, 3:].exp(), a[:, 3:]], -1)

    check(concatenate_columns, torch.randn(5001, 4), torch.randn(5001, 4), kernels=1)
