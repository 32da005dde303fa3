"""The steps of a program, as Python text over `x`.

In braces: `d` is any dimension and `k` a small count. `new(...)` is a further input of that shape, `ids(limit, ...)` an
input of indices, and `mask(...)` one of bools. `s` is the shape of `x`, and `n` a typical layer width.
"""

UNARY = [
    *(
        f"x.{name}()"
        for name in ("abs", "sin", "cos", "tanh", "sigmoid", "erf", "relu", "round", "floor", "atan", "sinc")
    ),
    *(f"F.{name}(x)" for name in ("gelu", "silu", "elu", "softplus", "mish", "hardswish", "logsigmoid", "leaky_relu")),
    *("(x * 1e6).sin()", "(x * 3000).cos()", "x.clamp(-3, 3).exp()", "(x.abs() + 1).log()", "(x.abs() + 1).rsqrt()"),
    *("x.abs().pow(1.7)", "x ** 3", "(x.abs() + 1).lgamma()", "(x.abs() + 1).digamma()", "x.tanh().mul(0.9).erfinv()"),
    *("x.fmod(0.7)", "x.remainder(3)", "x.tan().clamp(-9, 9)", "torch.special.i0(x.tanh())", "x.nan_to_num()"),
    *("x.float()", "x.to(torch.bfloat16)", "x.double()", "F.gelu(x, approximate='tanh')", "F.dropout(x, 0.1)"),
]
BINARY = [
    *("x + {new(*s)}", "x * {new(s[-1])}", "x - {new(*s[:-1], 1)}", "torch.maximum(x, {new(*s)})", "x * 2 + 1"),
    *("x / ({new(*s)}.abs() + 1)", "torch.where({mask(*s)}, x, 0)", "x.masked_fill({mask(s[-1])}, -1)", "x // 3"),
    *("torch.lerp(x, {new(*s)}, 0.3)", "torch.atan2(x, {new(*s)})", "torch.logaddexp(x, {new(*s)})", "(x > 0) * x"),
    *("torch.addcmul(x, {new(*s)}, {new(*s)})", "torch.hypot(x, {new(*s[1:])})", "x * {new(s[0], *[1] * len(s[1:]))}"),
]
REDUCTIONS = [
    *(f"x.{name}({{d}})" for name in ("sum", "mean", "amax", "var", "std", "logsumexp", "argmax", "cumsum", "softmax")),
    *("x.sum()", "x.abs().max()", "x.norm(dim={d})", "x.max({d}).values", "x.log_softmax({d})", "(x > 0).any({d})"),
    *(
        "x.cummax({d}).values",
        "x.tanh().cumprod({d})",
        "x.logcumsumexp({d})",
        "F.normalize(x, dim={d})",
        "x.tanh().prod({d})",
    ),
    *("x - x.mean({d}, keepdim=True)", "x.sum((0, -1))", "F.layer_norm(x, x.shape[-1:], {new(s[-1])}, {new(s[-1])})"),
    *("F.rms_norm(x, x.shape[-1:], {new(s[-1])})", "F.cosine_similarity(x, {new(*s)}, {d})", "x.count_nonzero({d})"),
    *(
        "x.topk(2, {d}).values",
        "x.sort({d}).values",
        "x.median({d}).values",
        "F.mse_loss(x, {new(*s)})",
        "x.diff(dim={d})",
    ),
    *("F.cross_entropy(x.flatten(0, -2), {ids(s[-1], prod(s[:-1]))})", "F.smooth_l1_loss(x, {new(*s)})"),
    "F.binary_cross_entropy_with_logits(x, {new(*s)}.sigmoid())",
]
DATA_MOVEMENT = [
    *(
        "x.transpose({d}, -1).contiguous()",
        "x.flip({d})",
        "x.roll({k}, {d})",
        "torch.cat([x, {new(*s)}], {d})",
        "x.clone()",
    ),
    *("torch.stack([x, x * 2], {d})", "torch.stack([x, {new(*s)}], -1)", "x.repeat_interleave(2, {d})", "x.tril()"),
    *("F.pad(x, (1, {k}))", "F.pad(x, (0, 0, {k}, 1))", "x[..., ::2] * 2", "x[1:] + x[:-1]", "x.flatten() + 1"),
    *("x.repeat(2, *[1] * (x.ndim - 1))", "x.unfold(-1, 2, 1).sum(-1)", "x.diagonal(0, -2, -1).sum(-1)", "F.glu(x)"),
    *("x[{ids(s[0], s[0])}]", "x[..., {ids(s[-1], s[-1])}]", "x.gather({d}, {ids(s[d], *s)})", "x[x > 0].sum()"),
    *("x.index_select({d}, {ids(s[d], s[d])})", "x.index_add({d}, {ids(s[d], s[d])}, {new(*s)})"),
    *("x.scatter_add({d}, {ids(s[d], *s)}, {new(*s)})", "F.embedding({ids(s[0], 64, 20)}, x.flatten(1)[:, :512])"),
    *(
        "x.scatter_reduce({d}, {ids(s[d], *s)}, {new(*s)}, 'amax')",
        "torch.bucketize(x, torch.linspace(-2, 2, 50).to(x))",
    ),
    *("x.index_fill({d}, {ids(s[d], 2)}, 0)", "F.one_hot(x.argmax(-1), 10 + x.shape[-1])"),
]
MUTATIONS = [
    *(
        "(x[0].add_(1), x[:2] * 2)[1]",
        "(x[..., {k - 1}].mul_({new(*s[:-1])}), x[0] + 1)[1]",
        "x.mul_(0.5).add_({new(*s)})",
    ),
    *("x.index_add_(0, {ids(s[0], 2)}, {new(2, *s[1:])})[1] + 1", "x.masked_fill_({mask(*s)}, 0)"),
]
MATMULS = [
    *("F.linear(x, {new(n, s[-1])}, {new(n)})", "x @ {new(s[-1], n)}", "x @ {new(s[-1])}", "x.mT @ {new(*s[:-1], n)}"),
    *(
        "{new(s[-2])} @ x",
        "x @ {new(*s[:-2], s[-1], k)}",
        "x[..., :256, :] @ x[..., :256, :].mT",
        "torch.cdist(x, {new(n, s[-1])})",
    ),
    *(
        "F.scaled_dot_product_attention(x, {new(*s)}, {new(*s)})",
        "F.scaled_dot_product_attention(x, x, x, is_causal=True)",
    ),
    *("(x @ {new(*s)}.mT).softmax(-1) @ x", "x.unsqueeze(-1) * {new(k)}"),
]
IMAGE_OPERATORS = [
    *(
        "F.conv2d(x, {new(n, s[1], 3, 3)}, padding=1)",
        "F.conv2d(x, {new(n, s[1], 1, 1)}, {new(n)})",
        "F.max_pool2d(x, 2)",
    ),
    *("F.conv2d(x, {new(s[1], 1, 2 * k + 1, 2 * k + 1)}, padding={k}, groups=x.shape[1])", "F.max_pool2d(x, 3, 2, 1)"),
    *(
        "F.conv2d(x, {new(n, s[1], 5, 5)}, stride=2, padding=2)",
        "F.conv_transpose2d(x, {new(s[1], 16, 4, 4)}, None, 2, 1)",
    ),
    *(
        "F.conv1d(x.flatten(2), {new(n, s[1], k + 1)}, dilation={k})",
        "F.avg_pool2d(x, {k + 1})",
        "F.avg_pool2d(x, 3, 1, 1)",
    ),
    *("F.adaptive_avg_pool2d(x, {k})", "F.adaptive_max_pool2d(x, 5)", "F.group_norm(x, 1, {new(s[1])}, {new(s[1])})"),
    *("F.batch_norm(x, None, None, {new(s[1])}, {new(s[1])}, True)", "F.instance_norm(x)", "F.pixel_unshuffle(x, 2)"),
    *("F.interpolate(x, scale_factor=2)", "F.interpolate(x, scale_factor=1.5, mode='bilinear')", "F.unfold(x, 2)"),
    *(
        "F.interpolate(x, size=(96, 80), mode='bicubic')",
        "F.interpolate(x, scale_factor=0.3, mode='bilinear', antialias=True)",
    ),
    *("F.pad(x, (2, 2, 2, 2), mode='reflect')", "F.grid_sample(x, {new(s[0], 60, 60, 2)}.tanh(), align_corners=False)"),
    *("x.permute(0, 2, 3, 1).contiguous()", "x.mean((2, 3))", "F.prelu(x, {new(s[1])})", "F.local_response_norm(x, 3)"),
]
ANY_SHAPE = (UNARY, BINARY, REDUCTIONS, REDUCTIONS, DATA_MOVEMENT, DATA_MOVEMENT, MATMULS)
