"""The families of the structured fuzzer. Each builder draws a function and its shapes, and returns them as a `Case`."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tests.support import DEVICE

from .operands import COTANGENTS, FINITE, GENERATORS, MASK_VALUES, WEIGHTS, select_slices

FLOAT32, FLOAT16, BFLOAT16 = torch.float32, torch.float16, torch.bfloat16
IGNORED_LABEL = -100


@dataclass
class Case:
    """A function with fixed shapes, and a generator of its operands."""

    description: str
    dtype: torch.dtype
    function: Callable  # Takes the operands by keyword, except "cotangent", and returns one tensor.
    reordered: Callable  # The same function with another order of summation, to calibrate the oracle.
    draw_operands: Callable  # Fills an `Operands`.
    differentiable: tuple = ()  # Operand names, as are the next three.
    frozen: tuple = ()  # Passed as parameters, and compiled with `freezing`.
    maskable_operands: tuple = ()  # Their non-finite elements need not spread through a mask.
    tied_operands: tuple = ()  # Eager cancels their equal elements exactly, in any order.
    epilogue: Callable | None = None  # Monotonic, and applied to the function's result.
    reference: Callable | None = None  # Replaces `function` in eager runs.

    def append_epilogue(self, function):
        epilogue = self.epilogue
        return (lambda **operands: epilogue(function(**operands))) if epilogue else function

    def compute_results(self, function, tensors, gradient_epilogue=None):
        """Return the output of `function` and the gradients of the differentiable operands, by name."""
        operands = {name: tensor.detach() for name, tensor in tensors.items() if name != "cotangent"}
        operands |= {name: torch.nn.Parameter(operands[name], requires_grad=False) for name in self.frozen}
        sources = {f"{name}.grad": operands[name].requires_grad_() for name in self.differentiable}
        with torch.set_grad_enabled(bool(sources)):
            output = function(**operands)
            if not sources:
                return {"output": output}
            root = gradient_epilogue(output) if gradient_epilogue else output
        gradients = torch.autograd.grad(root, list(sources.values()), tensors["cotangent"].to(root.dtype))
        return {"output": output.detach(), **dict(zip(sources, gradients, strict=True))}

    def evaluate_reference(self, tensors):
        """Return eager's results, with the output as it is before the epilogue."""
        return self.compute_results(self.reference or self.function, tensors, self.epilogue)


def format_case(name, dtype, **settings):
    fields = [f"{key}={value}".replace(" ", "") for key, value in settings.items() if value not in (None, False)]
    return " ".join([name, str(dtype).removeprefix("torch."), *fields])


def draw_convolution_operands(operands, x_shape, w_shape, groups):
    rng = operands.rng
    scale = rng.choice((1, math.prod(w_shape[1:]) ** -0.5))
    scenario = rng.choice(("nonnegative", "dirac", "masked_rows", "masked_channels", *["independent"] * 4))
    if scenario == "nonnegative":
        operands.draw_operand("x", x_shape, ["sparse_nonnegative"])
        operands.draw_operand("w", w_shape, ["rectified", "sparse_nonnegative"], scale)
    elif scenario == "dirac":
        operands.draw_operand("x", x_shape, ["rectified", "rectified", "sparse", "scaled_slices", "outliers"])
        operands.draw_operand("w", w_shape, ["identity"])
    elif scenario == "independent":
        operands.draw_operand("x", x_shape, (*FINITE, "nonfinite"))
        operands.draw_operand("w", w_shape, WEIGHTS, scale)
    else:
        x, w = (
            operands.draw_operand("x", x_shape, ["gaussian"]),
            operands.draw_operand("w", w_shape, ["gaussian"], scale),
        )
        fill = rng.choice(MASK_VALUES)
        if scenario == "masked_rows" or groups > 1:  # As in PixelCNN, a pixel does not see the rows below it.
            w[:, :, w_shape[2] // 2 + 1 :] = 0
            x[:, :, rng.randrange(1, x_shape[2]) :] = fill
        else:
            channel = rng.randrange(min(x_shape[1], *w_shape[:2]))
            w[:, channel], w[channel], x[:, channel] = 0, 0, fill
        operands.structures.update(x=f"{scenario}({fill})", w="masked")


def build_convolution(rng):
    mode = rng.choice(("inference", "inference", "training", "training", "batch_norm", "batch_norm"))
    dtype, stride, groups, is_transposed = FLOAT32, 1, 1, False
    if rng.random() < 0.7:  # Large enough for Winograd, in the weight gradient too.
        batch, channels, filters = 2, rng.choice((32, 40, 64)), rng.choice((32, 48, 64))
        pixels, window, padding = rng.choice(((24, 24), (23, 26), (28, 28))), (3, 3), rng.choice((0, 1, 1, 1))
    else:
        batch, channels, filters = rng.choice((1, 3)), rng.choice((3, 16, 40)), rng.choice((8, 35))
        pixels = rng.choice(((67,), (14, 19), (14, 19), (6, 7, 9)))
        window = (rng.choice((1, 2, 3, 5)),) * len(pixels)
        stride, padding = rng.choice((1, 1, 2)), rng.choice((0, (window[0] - 1) // 2))
        dtype = FLOAT32 if mode == "training" else rng.choice((FLOAT32, FLOAT32, BFLOAT16))
        if rng.random() < 0.25:
            groups = filters = channels
        is_transposed = groups == 1 and rng.random() < 0.25
    x_shape = (batch, channels, *pixels)
    w_shape = (channels, filters, *window) if is_transposed else (filters, channels // groups, *window)
    convolve = getattr(F, f"conv{'_transpose' if is_transposed else ''}{len(pixels)}d")
    epilogues = (None, torch.relu) if mode == "training" else (None, torch.relu, torch.sqrt, torch.log, torch.sign)
    epilogue, has_bias = rng.choice(epilogues), rng.random() < 0.3
    is_frozen = mode != "training" and rng.random() < 0.5
    is_channels_last = rng.random() < 0.3

    def compute_result(x, w, bias=None, mean=None, variance=None, gamma=None, beta=None):
        y = convolve(x, w, bias, stride=stride, padding=padding, groups=groups)
        return y if mean is None else F.batch_norm(y, mean, variance, gamma, beta)

    def compute_reordered(x, w, **others):
        if groups == 1:
            x, w = x.flip(1), w.flip(0 if is_transposed else 1)
        return compute_result(x.flip(0).contiguous(), w, **others).flip(0)

    def draw_operands(operands):
        draw_convolution_operands(operands, x_shape, w_shape, groups)
        tensors = operands.tensors
        if is_channels_last:
            tensors["x"] = tensors["x"].movedim(1, -1).contiguous().movedim(-1, 1)
        if has_bias:
            operands.draw_operand("bias", [filters], ["zeros", "zeros", "gaussian", "sparse", "offset"])
        if mode == "batch_norm":
            operands.draw_operand("mean", [filters], ["zeros", "zeros", "gaussian", "offset"])
            operands.draw_operand("variance", [filters], ["identity", "one_signed", "scaled_slices", "sparse"]).abs_()
            operands.draw_operand("gamma", [filters], ["identity", "gaussian", "zero_slices", "scaled_slices"])
            operands.draw_operand("beta", [filters], ["zeros", "zeros", "gaussian"])
        if mode == "training":
            y = compute_result(**tensors)
            term_magnitude = compute_result(**{name: tensor.abs() for name, tensor in tensors.items()})
            cotangent = operands.draw_operand("cotangent", y.shape, COTANGENTS)
            if epilogue:  # Where rounding decides the sign of `y`, either gradient of `relu` is right.
                cotangent.masked_fill_(y.abs() < 1e-5 * term_magnitude, 0)

    weights = ("w", "bias") if has_bias else ("w",)
    statistics = ("mean", "variance", "gamma", "beta") if mode == "batch_norm" else ()
    description = format_case(
        convolve.__name__,
        dtype,
        mode=mode,
        x=x_shape,
        w=w_shape,
        stride=stride,
        padding=padding,
        channels_last=is_channels_last,
        epilogue=epilogue and epilogue.__name__,
        freezing=is_frozen,
    )
    return Case(
        description,
        dtype,
        compute_result,
        compute_reordered,
        draw_operands,
        differentiable=("x", *weights) if mode == "training" else (),
        frozen=(*weights, *statistics) if is_frozen else (),
        epilogue=epilogue,
    )


def draw_visibility(rng, query_count, key_count, allows_empty_rows):
    """Return the name of a mask pattern, and a boolean matrix that is true where a query sees a key."""
    distance = torch.arange(query_count)[:, None] + (key_count - query_count) - torch.arange(key_count)
    patterns = {
        "causal": distance >= 0,
        "window": distance.abs() <= rng.choice((0, 3, 100)),
        "padding": (torch.arange(key_count) < rng.randrange(1, key_count)).expand_as(distance),
        "random": (torch.rand(distance.shape) < 0.2) | (distance == 0),
    }
    if allows_empty_rows:
        patterns["empty_rows"] = ~select_slices(rng, distance.shape, 0, 0.2).expand_as(distance)
    name = rng.choice(list(patterns))
    return name, patterns[name].contiguous()


def build_attention(rng):
    form = rng.choice(("sdpa", "sdpa", "sdpa", "sdpa", "manual", "manual", "flex"))
    masking = rng.choice(("causal", "window") if form == "flex" else (None, None, "causal", "boolean", "additive"))
    dtype = rng.choice((FLOAT32, FLOAT32, FLOAT32, FLOAT32, BFLOAT16))
    key_count, width = rng.choice((300, 300, 333, 530)), rng.choice((16, 32, 64, 64))
    query_count = key_count if form == "flex" or masking == "causal" else rng.choice((1, 67, 130, 300))
    head_count = 2 if query_count * key_count < 100_000 else 1
    is_training = form != "flex" and rng.random() < 0.7
    q_shape, k_shape = (1, head_count, query_count, width), (1, head_count, key_count, width)

    def is_visible(batch, head, query, key):
        return query >= key if masking == "causal" else (query - key).abs() <= 40

    def attend_fused(q, k, v, mask=None):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=masking == "causal")

    def attend_manually(q, k, v, mask=None):
        scores = q @ k.mT * width**-0.5
        if masking in ("causal", "window"):
            positions = torch.arange(key_count, device=q.device)
            mask = is_visible(0, 0, positions[:, None], positions)
        if mask is not None:
            scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -math.inf)
        return scores.softmax(-1) @ v

    compute_attention, compute_reference = attend_fused if form == "sdpa" else attend_manually, None
    if form == "flex":
        block_mask = create_block_mask(is_visible, None, None, query_count, key_count, DEVICE)

        def compute_attention(q, k, v):
            return flex_attention(q, k, v, block_mask=block_mask)

        def compute_reference(q, k, v):
            """Compute what uncompiled `flex_attention` does, without its tracing at every call."""
            wide = torch.promote_types(q.dtype, FLOAT32)
            return attend_manually(q.to(wide), k.to(wide), v.to(wide)).to(q.dtype)

    def compute_reordered(q, k, v, mask=None):
        q, k, v = q.flip(-1), k.flip(-1), v.flip(-1)
        if masking not in ("causal", "window"):
            k, v, mask = k.flip(-2), v.flip(-2), None if mask is None else mask.flip(-1)
        if form == "flex":
            return compute_reference(q, k, v).flip(-1)
        if form == "manual" or not all(tensor.isfinite().all() for tensor in (q, k, v)) or is_training:
            return compute_attention(q, k, v, mask).flip(-1)
        with sdpa_kernel(SDPBackend.MATH):
            return compute_attention(q, k, v, mask).flip(-1)

    def draw_operands(operands):
        rng = operands.rng
        # Scores in the thousands make the softmax chaotic, and then every result is within the tolerance.
        moderate = ("gaussian", "gaussian", "sparse", "rectified", "one_signed", "zero_slices")
        structures = FINITE if rng.random() < 0.3 else moderate if rng.random() < 0.6 else ["gaussian"]
        operands.draw_operand("q", q_shape, structures)
        operands.draw_operand("k", k_shape, structures)
        v = operands.draw_operand("v", k_shape, (*FINITE, "offset", "offset", "nonfinite"))
        if masking in ("boolean", "additive"):
            pattern, mask = draw_visibility(rng, query_count, key_count, allows_empty_rows=True)
            is_hidden_key = ~mask.any(0)
            if is_hidden_key.any() and rng.random() < 0.5:
                v[..., is_hidden_key, :] = fill = rng.choice(MASK_VALUES)
                operands.structures["v"] += f"+masked({fill})"
            if masking == "additive":
                fill = rng.choice((*MASK_VALUES, -math.inf, torch.finfo(dtype).min))
                pattern, mask = f"{pattern}({fill:.3g})", torch.zeros(mask.shape).masked_fill(~mask, fill)
            operands.add_operand("mask", mask, pattern)
        if is_training:
            operands.draw_operand("cotangent", q_shape, COTANGENTS)

    maskable_operands = ("v", "cotangent") if is_training else ("v",)
    return Case(
        format_case(form, dtype, q=q_shape, k=k_shape, masking=masking, training=is_training),
        dtype,
        compute_attention,
        compute_reordered,
        draw_operands,
        differentiable=("q", "k", "v") if is_training else (),
        maskable_operands=maskable_operands if masking else (),
        reference=compute_reference,
    )


def draw_labels(operands, row_count, class_count):
    rng, labels = operands.rng, torch.randint(class_count, (row_count,))
    structure = rng.choice(("uniform", "constant", "some_ignored", "prefix_ignored", "one_counted", "all_ignored"))
    if structure == "constant":
        labels[:] = labels[0].item()
    elif structure == "some_ignored":
        labels[torch.rand(row_count) < 0.5] = IGNORED_LABEL
    elif structure == "prefix_ignored":
        labels[: row_count * 3 // 4] = IGNORED_LABEL
    elif structure != "uniform":
        labels[:] = IGNORED_LABEL
        if structure == "one_counted":
            labels[rng.randrange(row_count)] = rng.randrange(class_count)
    operands.add_operand("labels", labels, structure)


def draw_scalar_cotangent(operands):
    value = operands.rng.choice((1.0, 1.0, 1.0, 1.0, 65536.0, -0.3, 0.0, math.inf, math.nan))
    operands.add_operand("cotangent", torch.tensor(value), str(value))


def build_linear_cross_entropy(rng):
    is_chunked = rng.random() < 0.6  # The rewrite needs 2**23 logits and 512 rows.
    row_count, class_count = rng.choice(((512, 16384), (1024, 8192))) if is_chunked else (67, 1001)
    width, has_bias = 8 if is_chunked else 48, rng.random() < 0.4
    dtype = rng.choice((FLOAT32, FLOAT32, FLOAT32, BFLOAT16))
    reductions = ("sum", "per_label", "per_label", "mean", "scaled_mean")
    reduction = rng.choice(reductions if is_chunked else (*reductions, "none", "none"))
    smoothing = 0.0 if is_chunked else rng.choice((0.0, 0.1))

    def compute_result(h, w, labels, bias=None):
        logits = F.linear(h, w, bias).to(torch.promote_types(h.dtype, FLOAT32))
        torch_reduction = {"per_label": "sum", "scaled_mean": "mean"}.get(reduction, reduction)
        loss = F.cross_entropy(logits, labels, reduction=torch_reduction, label_smoothing=smoothing)
        if reduction == "per_label":
            return loss / (labels != IGNORED_LABEL).sum()
        return loss * 1024 if reduction == "scaled_mean" else loss

    def compute_reordered(h, w, labels, bias=None):
        labels = labels.where(labels == IGNORED_LABEL, class_count - 1 - labels)
        loss = compute_result(h.flip(0, 1), w.flip(0, 1), labels.flip(0), None if bias is None else bias.flip(0))
        return loss.flip(0) if loss.ndim else loss

    def draw_operands(operands):
        operands.draw_operand("h", (row_count, width), (*FINITE, "gaussian", "nonfinite"))
        operands.draw_operand("w", (class_count, width), WEIGHTS, width**-0.5)
        draw_labels(operands, row_count, class_count)
        if has_bias:
            bias = operands.draw_operand("bias", [class_count], ["zeros", "gaussian", "offset"])
            if operands.rng.random() < 0.3:  # A padded vocabulary.
                bias[-50:] = fill = operands.rng.choice(MASK_VALUES)
                operands.tensors["labels"].clamp_(max=class_count - 51)
                operands.structures["bias"] += f"+masked({fill})"
        if reduction == "none":
            operands.draw_operand("cotangent", [row_count], COTANGENTS)
        else:
            draw_scalar_cotangent(operands)

    description = format_case(
        "linear_cross_entropy", dtype, logits=(row_count, class_count), reduction=reduction, smoothing=smoothing
    )
    differentiable = ("h", "w", "bias") if has_bias else ("h", "w")
    return Case(description, dtype, compute_result, compute_reordered, draw_operands, differentiable)


POINTWISE_LOSSES = {
    "mse": F.mse_loss,
    "l1": F.l1_loss,
    "huber": F.huber_loss,
    "bce_with_logits": lambda x, y, reduction: F.binary_cross_entropy_with_logits(x, y, reduction=reduction),
    "kl_div": lambda x, y, reduction: F.kl_div(x.log_softmax(-1), y, reduction=reduction),
    "soft_cross_entropy": F.cross_entropy,
}


def build_loss(rng):
    if rng.random() < 0.65:
        return build_linear_cross_entropy(rng)
    name, shape = rng.choice(list(POINTWISE_LOSSES)), rng.choice(((67, 130), (5, 3001)))
    reduction = rng.choice(("none", "sum", "batchmean" if name == "kl_div" else "mean"))
    loss = POINTWISE_LOSSES[name]

    def compute_result(x, target):
        return loss(x, target, reduction=reduction)

    def compute_reordered(x, target):
        result = compute_result(x.flip(0, 1), target.flip(0, 1))
        return result.flip(list(range(result.ndim)))

    def draw_operands(operands):
        x, target = operands.draw_operand("x", shape), operands.draw_operand("target", shape, (*FINITE, "identity"))
        if name not in ("mse", "l1", "huber"):
            target.abs_().clamp_(max=1)
            if operands.rng.random() < 0.3:
                x.masked_fill_(target == 0, fill := operands.rng.choice(MASK_VALUES))
                operands.structures["x"] += f"+masked({fill})"
        if reduction == "none":
            operands.draw_operand("cotangent", compute_result(x, target).shape, COTANGENTS)
        else:
            draw_scalar_cotangent(operands)

    description = format_case(name, FLOAT32, x=shape, reduction=reduction)
    return Case(description, FLOAT32, compute_result, compute_reordered, draw_operands, differentiable=("x",))


INTEGER_RANGES = {"int8": (-128, 127), "uint8": (0, 255), "int4": (-8, 7)}
DEQUANTISERS = {
    "zero_point": lambda q, zero, scale: (q.to(scale.dtype) - zero.to(scale.dtype)) * scale,
    "integer_zero_point": lambda q, zero, scale: (q.int() - zero.int()).to(scale.dtype) * scale,
    "symmetric": lambda q, zero, scale: q.to(scale.dtype) * scale,
    "offset": lambda q, zero, scale: q.to(scale.dtype) * scale - zero.to(scale.dtype) * scale,
}


def build_quantised(rng):
    dtype, storage = rng.choice((FLOAT32, BFLOAT16, BFLOAT16, FLOAT16)), rng.choice(list(INTEGER_RANGES))
    row_count, column_count = rng.choice((1, 1, 1, 2, 3, 4, 7, 16, 35)), rng.choice((67, 256, 512))
    depth = rng.choice((256, 512, 1024))
    group_size = rng.choice((32, 128, depth, depth))
    form = rng.choice(("zero_point", "zero_point", "zero_point", *DEQUANTISERS))
    is_frozen, dequantise = rng.random() < 0.4, DEQUANTISERS[form]
    low, high = INTEGER_RANGES[storage]
    group_shape = (column_count, depth // group_size, 1)

    def compute_result(x, q, zero, scale):
        return F.linear(x, dequantise(q.unflatten(1, (-1, group_size)), zero, scale).flatten(1))

    def compute_reordered(x, q, zero, scale):
        return compute_result(x.flip(1), q.flip(1), zero.flip(1), scale.flip(1))

    def draw_operands(operands):
        rng = operands.rng
        middle = (low + high + 1) // 2
        zero = torch.full(group_shape, 0 if form == "symmetric" else middle)
        if form != "symmetric" and rng.random() < 0.6:
            zero = torch.randint(low, high + 1, group_shape)
        structure = rng.choice(("gaussian", "gaussian", "sparse", "rectified", "zero_slices", "zeros", "identity"))
        steps = GENERATORS[structure](rng, (column_count, depth)) * rng.choice((2, (high - low) / 6))
        x = operands.draw_operand("x", (row_count, depth), (*FINITE, "nonfinite"))
        if rng.random() < 0.4:  # Large activations that meet only weights equal to their zero point.
            channels = rng.sample(range(depth), 4)
            fill = rng.choice((6e4, 6e4, -9999.0) if dtype is FLOAT16 else (6e4, 6e4, *MASK_VALUES))
            x[:, channels], steps[:, channels] = fill, 0
            operands.structures["x"] += f"+masked({fill})"
        q = (steps.round().unflatten(1, (-1, group_size)) + zero).clamp(low, high).flatten(1)
        integer_dtype = torch.uint8 if storage == "uint8" else torch.int8
        operands.add_operand("q", q.to(integer_dtype), structure)
        operands.add_operand("zero", zero.to(integer_dtype))
        operands.draw_operand(
            "scale", group_shape, ["one_signed", "one_signed", "constant", "scaled_slices"], 0.01
        ).abs_()

    description = format_case(
        form, dtype, q=storage, x=(row_count, depth), columns=column_count, group=group_size, freezing=is_frozen
    )
    frozen = ("q", "zero", "scale") if is_frozen else ()
    return Case(description, dtype, compute_result, compute_reordered, draw_operands, frozen=frozen)


# Each takes an input of shape (batch, channels, length), a weight and a bias.
NORMS = {
    "layer_norm": lambda x, w, b: F.layer_norm(x, w.shape, w, b),
    "rms_norm": lambda x, w, b: F.rms_norm(x, w.shape, w, 1e-6) + b,
    "group_norm": lambda x, w, b: F.group_norm(x, 2, w, b),
    "batch_norm": lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
    "instance_norm": lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
}
STATISTICS = {
    "var": lambda x: x.var(-1, keepdim=True),
    "std": lambda x: x.std(-1, keepdim=True),
    "column_var": lambda x: x.var(1, keepdim=True, correction=0),
    "normalize": lambda x: F.normalize(x, dim=-1),
}


def build_norm(rng):
    name, shape = rng.choice([*NORMS, "layer_norm", *STATISTICS]), rng.choice(((3, 6, 67), (4, 16, 768), (2, 4, 9001)))
    dtype, is_training = rng.choice((FLOAT32, FLOAT32, FLOAT32, BFLOAT16)), rng.random() < 0.7
    is_per_column = name in ("layer_norm", "rms_norm")
    operator = NORMS.get(name) or STATISTICS[name]

    def compute_result(x, w=None, b=None):
        return operator(x) if w is None else operator(x, w, b)

    def compute_reordered(x, w=None, b=None):
        if is_per_column:
            w, b = w.flip(0), b.flip(0)
        return compute_result(x.flip(0, 2), w, b).flip(0, 2)

    def draw_operands(operands):
        operands.draw_operand("x", shape, (*FINITE, "offset", "constant_slices", "nonfinite"))
        if name in NORMS:
            length = shape[2 if is_per_column else 1]
            operands.draw_operand("w", [length], ["identity", "identity", "gaussian", "zero_slices", "scaled_slices"])
            operands.draw_operand("b", [length], ["zeros", "zeros", "gaussian"])
        if is_training:
            operands.draw_operand("cotangent", compute_result(**operands.tensors).shape, COTANGENTS)

    differentiable = ("x", "w", "b") if name in NORMS else ("x",)
    return Case(
        format_case(name, dtype, x=shape, training=is_training),
        dtype,
        compute_result,
        compute_reordered,
        draw_operands,
        differentiable=differentiable if is_training else (),
        tied_operands=("x",),
    )


FAMILIES = {
    "convolution": build_convolution,
    "attention": build_attention,
    "loss": build_loss,
    "quantised": build_quantised,
    "norm": build_norm,
}
