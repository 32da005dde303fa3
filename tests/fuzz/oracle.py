"""The element-wise comparison of a result with eager's.

The project's rule compares the largest errors of two tensors, so one huge element can hide errors in all the others.
Here each element gets its own tolerance around the float64 result:

- Its *noise* is the RMS change of its float64 value when every operand element is perturbed by a relative rounding
  error, plus one rounding of the value itself. Noise is large where terms cancel. It is zero for a structural zero,
  since a relative perturbation keeps zero operands at zero, but not for a zero that comes from cancellation.
  Half of these runs also perturb the inexact tensors that are saved for the backward pass. That exposes cancellation
  between intermediate results, such as the two terms of a saturated softmax's gradient.
- Its *tolerance* is twice eager's largest error among the elements whose noise is within `NOISE_OCTAVES` of its own,
  and at least the error that another order of summation causes (`REORDERING_NOISE`). Eager's error is also sampled on
  slightly rescaled operands, so that one lucky run of eager does not set the limit. A structural zero has no tolerance.

An element passes if it is within that tolerance of float64, or within `assert_close`'s defaults of eager. The second
test does not excuse a different sign (negative, zero or positive) where the whole tolerance interval has eager's sign.
A NaN or an infinity must be the same as eager's or float64's, or any of them where those two have different ones.

A monotonic epilogue (`relu`, `sqrt`, `log`, `sign`) is applied to both ends of the interval. So `sqrt` may return NaN
only where its argument's interval includes negative numbers.

In masked attention a non-finite operand need not spread to the elements that the mask makes independent of it. Where
those are finite, they are compared with the results for operands in which it has been replaced by a finite number.
"""

import contextlib
import functools
import math

import torch
import torch.nn.functional as F

ERROR_FACTOR = 2
NOISE_OCTAVES = 2
# In units of an element's noise. float32 sums round at every term. float16 and bfloat16 are summed in float32.
REORDERING_NOISE = {torch.float32: 32, torch.float16: 4, torch.bfloat16: 4}
# Below these magnitudes, an intermediate result may have underflowed.
UNDERFLOW = {torch.float32: 1e-30, torch.float16: 2.0**-22, torch.bfloat16: 1e-30}
RELATIVE_TOLERANCE = {torch.float32: 1.3e-6, torch.float16: 1e-3, torch.bfloat16: 1.6e-2}  # `assert_close`'s defaults.
ABSOLUTE_TOLERANCE = 1e-5
# (perturbed float64 runs, rescaled eager runs). The expensive second round only confirms a failure of the first.
SAMPLE_COUNTS = ((2, 0), (12, 8))


def map_floats(function, tensors):
    return {name: function(name, tensor) if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}


def widen_operands(tensors):
    return map_floats(lambda name, tensor: tensor.double(), tensors)


def is_close(actual, expected, dtype):
    return torch.isclose(actual, expected, RELATIVE_TOLERANCE[dtype], ABSOLUTE_TOLERANCE, equal_nan=True)


def draw_factors(tensor):
    return torch.rand(tensor.shape, device=tensor.device).double() * 2 - 1


def zero_nonfinite(tensor):
    return tensor.nan_to_num(0, 0, 0)


def pool_errors(errors, noise):
    """Return, for each element, the largest of `errors` among the elements with similar `noise`."""
    octaves = (noise.log2().clamp(-200, 200) + 200).long().flatten()
    largest = errors.new_zeros(401).scatter_reduce(0, octaves, errors.flatten(), "amax")
    pooled = F.max_pool1d(largest[None], 2 * NOISE_OCTAVES + 1, 1, NOISE_OCTAVES)[0]
    return pooled[octaves].view(errors.shape)


class Reference:
    """Eager's results for `tensors`, and lazily the float64 results and the samples that determine tolerances."""

    def __init__(self, case, tensors):
        self.case, self.tensors = case, tensors
        self.eager = case.evaluate_reference(tensors)
        self.perturbed_count = self.rescaled_count = 0
        self.squared_changes = dict.fromkeys(self.eager, 0)

    @functools.cached_property
    def exact(self):
        return self.case.evaluate_reference(widen_operands(self.tensors))

    @functools.cached_property
    def eager_errors(self):
        return {name: zero_nonfinite(result - self.exact[name]).abs() for name, result in self.eager.items()}

    def perturb_operand(self, name, tensor):
        wide = tensor.double()
        if name in self.case.tied_operands:  # The perturbation is a hash of the value, so equal elements stay equal.
            factors = (zero_nonfinite(wide).frexp().mantissa * (1e9 * (1 + torch.rand(()).item()))).sin()
        else:
            factors = draw_factors(tensor)
        return wide * (1 + factors * torch.finfo(tensor.dtype).eps / 2)

    def perturb_saved_tensor(self, tensor):
        if not tensor.is_floating_point():
            return tensor
        tensor, dtype = tensor.detach(), self.case.dtype
        perturbed = tensor * (1 + draw_factors(tensor) * torch.finfo(dtype).eps / 2)
        return tensor.where(tensor.to(dtype) == tensor, perturbed)

    def evaluate_perturbed(self, perturbs_saved_tensors):
        hooks = torch.autograd.graph.saved_tensors_hooks(self.perturb_saved_tensor, lambda tensor: tensor)
        with hooks if perturbs_saved_tensors else contextlib.nullcontext():
            return self.case.evaluate_reference(map_floats(self.perturb_operand, self.tensors))

    def collect_samples(self, perturbed_count, rescaled_count):
        def rescale_operand(name, tensor):
            return tensor * (1 - torch.rand(()).item() * math.sqrt(torch.finfo(tensor.dtype).eps))

        while self.perturbed_count < perturbed_count:
            self.perturbed_count += 1
            perturbs_saved_tensors = self.perturbed_count % 2 == 0 and not self.case.tied_operands
            for name, result in self.evaluate_perturbed(perturbs_saved_tensors).items():
                self.squared_changes[name] += zero_nonfinite(result - self.exact[name]).square()
        while self.rescaled_count < rescaled_count:
            self.rescaled_count += 1
            for name, errors in Reference(self.case, map_floats(rescale_operand, self.tensors)).eager_errors.items():
                self.eager_errors[name] = self.eager_errors[name].maximum(errors)

    def compute_tolerance(self, name):
        dtype, exact = self.eager[name].dtype, zero_nonfinite(self.exact[name])
        noise = (self.squared_changes[name] / self.perturbed_count).sqrt() + exact.abs() * torch.finfo(dtype).eps / 2
        tolerance = ERROR_FACTOR * pool_errors(self.eager_errors[name], noise)
        tolerance = tolerance.maximum(REORDERING_NOISE[self.case.dtype] * noise) + UNDERFLOW[dtype]
        is_structural_zero = (noise == 0) & (self.eager_errors[name] == 0)
        return tolerance.masked_fill(is_structural_zero, 0)

    def apply_epilogue(self, name, tensor):
        return self.case.epilogue(tensor) if name == "output" and self.case.epilogue else tensor

    def is_trivially_equal(self, name, actual):
        """Return the mask of the elements that pass whatever their tolerance is."""
        expected = self.apply_epilogue(name, self.eager[name])
        return is_close(actual, expected, actual.dtype) & (actual.sign() == expected.sign())

    def describe_mismatch(self, name, actual, is_checked):
        """Return a description of the elements of `actual` under `is_checked` that fail, or None."""
        dtype, tolerance = actual.dtype, self.compute_tolerance(name)
        is_accepted = self.is_trivially_equal(name, actual) | ~is_checked
        expected = self.apply_epilogue(name, self.eager[name]).double()
        lower, exact, upper = (self.apply_epilogue(name, self.exact[name] + side * tolerance) for side in (-1, 0, 1))
        actual, rounded_exact = actual.double(), exact.to(dtype).double()

        is_accepted |= (actual == rounded_exact) | (actual.isnan() & lower.isnan())
        is_ambiguous = ~expected.isfinite() & ~exact.isfinite() & ~is_close(expected, exact, dtype)
        is_accepted |= is_ambiguous & ~actual.isfinite()
        lower = lower.masked_fill(lower.isnan(), -math.inf)
        rounding = zero_nonfinite(actual).abs() * 2 * torch.finfo(dtype).eps if self.case.epilogue else 0
        is_accepted |= (lower <= actual + rounding) & (actual - rounding <= upper)
        has_fixed_sign = (lower.sign() == expected.sign()) & (upper.sign() == expected.sign())
        is_accepted |= is_close(actual, expected, dtype) & ~has_fixed_sign
        if is_accepted.all():
            return None

        is_finite = actual.isfinite() & expected.isfinite()
        kinds = {
            "finiteness": actual.isfinite() != expected.isfinite(),
            "nan-or-inf": ~actual.isfinite() & ~expected.isfinite(),
            "zero": is_finite & has_fixed_sign & (expected == 0),
            "sign": is_finite & has_fixed_sign & (actual.sign() != expected.sign()),
            "value": is_finite,
        }
        kind, is_failing = next((kind, mask & ~is_accepted) for kind, mask in kinds.items() if mask[~is_accepted].any())
        error = (actual - exact).abs()
        excess = (error / ((upper - lower) / 2 + 1e-300)).nan_to_num(1e300, 1e300)
        index = excess.masked_fill(~is_failing, -1).argmax()
        actual, expected, exact, lower, upper = (
            tensor.flatten()[index].item() for tensor in (actual, expected, exact, lower, upper)
        )
        position = [int(coordinate) for coordinate in torch.unravel_index(index, error.shape)] if error.ndim else []
        return (
            f"{kind} in {name}: {int(is_failing.sum())} of {error.numel()} elements; at {position} actual={actual:.9g} "
            f"eager={expected:.9g} float64={exact:.9g} tolerance={(upper - lower) / 2:.3g}"
        )

    def find_mismatch(self, results, checked_masks):
        names = [
            name
            for name, actual in results.items()
            if not self.is_trivially_equal(name, actual)[checked_masks[name]].all()
        ]
        for perturbed_count, rescaled_count in SAMPLE_COUNTS:
            if not names:
                return None
            self.collect_samples(perturbed_count, rescaled_count)
            mismatches = {name: self.describe_mismatch(name, results[name], checked_masks[name]) for name in names}
            names = [name for name, mismatch in mismatches.items() if mismatch]
        return " | ".join(mismatches[name] for name in names) or None


def find_difference(case, tensors, results):
    """Return a description of how `results` differ from eager's results for `tensors`, or None if they pass."""
    reference = Reference(case, tensors)
    for name, expected in reference.eager.items():
        actual = results[name]
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            return f"type of {name}: {actual.dtype}{list(actual.shape)}, eager {expected.dtype}{list(expected.shape)}"
    if all(tensors[name].isfinite().all() for name in case.maskable_operands):
        checked_masks = {name: torch.ones_like(actual, dtype=torch.bool) for name, actual in results.items()}
        return reference.find_mismatch(results, checked_masks)

    def replace_nonfinite(value):
        return tensors | {name: tensors[name].nan_to_num(value, value, value) for name in case.maskable_operands}

    first, second = (Reference(case, replace_nonfinite(value)) for value in (0.75, -1000.0))
    is_excluded = {}
    for name, actual in results.items():
        is_independent = first.exact[name] == second.exact[name]
        # Eager skips masked blocks too, so a NaN may spread further than eager's, but only within its own head.
        is_in_affected_head = ~reference.eager[name].isfinite().flatten(-2).all(-1)[..., None, None]
        is_excluded[name] = is_independent & (is_in_affected_head | actual.isfinite())
    return reference.find_mismatch(results, {name: ~is_excluded[name] for name in results}) or first.find_mismatch(
        results, {name: is_excluded[name] & actual.isfinite() for name, actual in results.items()}
    )
