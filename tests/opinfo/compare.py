"""Runs one job, and decides whether a difference from eager is uopc's."""

import contextlib
import logging
import warnings
from collections import Counter

import torch
from torch.utils import _pytree as pytree

from tests import support

BATCH_SIZE = 16  # Samples per graph. More would save little, and make a failure slower to isolate.

warnings.simplefilter("ignore")
logging.disable(logging.CRITICAL)  # Dynamo and FakeTensor log what they cannot trace.
torch._dynamo.config.capture_dynamic_output_shape_ops = True
torch._dynamo.config.capture_scalar_outputs = True


def run_job(job):
    """Return the record of `job`, in which "inputs" counts verdicts and "aten" lists the forward's fallbacks."""
    runner = JobRunner(job)
    samples = [sample for sample in job.generate_samples() if runner.is_valid_in_eager(sample)]
    for start in range(0, len(samples), BATCH_SIZE):
        runner.check_samples(samples[start : start + BATCH_SIZE])
    return {
        "job": job.name,
        "operator": job.operator.full_name,
        "dtypes": job.dtypes,
        "inputs": runner.verdicts,
        "aten": sorted(runner.forward_fallbacks),
        "aten in backward": sorted(runner.backward_fallbacks),
        "failures": runner.failures,
    }


def copy_argument(value, dtype=None):
    if dtype and isinstance(value, torch.dtype) and value.is_floating_point:  # As in `cumsum(x, 0, dtype=half)`.
        return dtype
    is_sparse = isinstance(value, torch.Tensor) and value.layout is not torch.strided
    return value.detach().clone() if is_sparse else support.clone_with_layout(value, dtype)


def describe_samples(samples):
    def describe_tensor(x):
        return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}/{x.stride()}" if x.layout is torch.strided else x

    return str(pytree.tree_map_only(torch.Tensor, describe_tensor, samples))[:400]


class JobRunner:
    def __init__(self, job):
        self.job, self.dynamic = job, "dynamic" in job.modes
        self.verdicts, self.failures, self.forward_fallbacks, self.backward_fallbacks = Counter(), [], set(), set()
        operator = job.operator.op

        def call_once(samples):  # It has no loop, so that Dynamo can resume after a graph break.
            return [operator(*samples[0][0], **samples[0][1])]

        def call_for_each(samples):
            return [operator(*args, **kwargs) for args, kwargs in samples]

        self.select_function = lambda samples: call_once if len(samples) == 1 else call_for_each

    def compute_results(self, function, samples, dtype=None):
        samples = pytree.tree_map(lambda value: copy_argument(value, dtype), samples)
        torch.manual_seed(0)
        outputs = function(samples)
        inputs = [x for x in pytree.tree_leaves(samples) if isinstance(x, torch.Tensor)]
        roots = [x for x in pytree.tree_leaves(outputs) if isinstance(x, torch.Tensor) and x.requires_grad]
        sources = [x for x in inputs if x.requires_grad]
        gradients = []
        if roots and sources:
            generator = torch.Generator().manual_seed(1)
            cotangents = [torch.randn(root.shape, generator=generator).bfloat16().to(root) for root in roots]
            gradients = torch.autograd.grad(roots, sources, cotangents, allow_unused=True)
            # Eager returns None for an unused input's gradient, where a compiled graph may return zeros.
            gradients = [torch.zeros_like(x) if g is None else g for x, g in zip(sources, gradients, strict=True)]
        if "empty" in self.job.operator.name:  # Uninitialised memory has only metadata to compare.
            outputs = [output.detach().zero_() for output in outputs]
        dense = pytree.tree_map_only(torch.Tensor, torch.Tensor.to_dense, (outputs, inputs, gradients))
        return dense[0], dense[1], [gradient.contiguous() for gradient in dense[2]]

    def is_valid_in_eager(self, sample):
        with contextlib.suppress(Exception):
            self.compute_results(self.select_function([sample]), [sample])
            return True
        self.verdicts["eager raises"] += 1
        return False

    def find_mismatch(self, compiled, samples, strides=True):
        """Return the exception that shows how `compiled` differs from eager, or None."""
        eager = self.select_function(samples)
        try:
            actual, expected = self.compute_results(compiled, samples), self.compute_results(eager, samples)
            support.assert_same(actual, expected, lambda: self.compute_results(eager, samples, torch.float64), strides)
        except Exception as error:
            return error
        return None

    def run_with_uopc(self, samples, fullgraph):
        compiled = support.Compiled(self.select_function(samples), dynamic=self.dynamic, fullgraph=fullgraph)
        error = self.find_mismatch(compiled, samples)
        for graph in compiled.graphs:
            fallbacks = self.backward_fallbacks if graph.name.startswith("backward") else self.forward_fallbacks
            fallbacks.update(call.origin.operator for call in graph.fallbacks)
        return compiled, error

    def check_samples(self, samples):
        """Record a verdict for each of `samples`. If the batch fails, run them singly and compare with `aot_eager`."""
        compiled, error = self.run_with_uopc(samples, fullgraph=True)
        if error is None:
            self.verdicts["match"] += len(samples)
            return
        if len(samples) > 1:
            previous_counts = len(self.failures), self.verdicts["match"]
            for sample in samples:
                self.check_samples([sample])
            if (len(self.failures), self.verdicts["match"] - len(samples)) == previous_counts and compiled.graphs:
                self.classify_failure(samples, compiled, error)  # They fail only together.
            return
        if not compiled.graphs and "CompileError" not in str(error):
            self.forward_fallbacks.add("(a graph break)")
            compiled, error = self.run_with_uopc(samples, fullgraph=False)
        self.verdicts[
            "match with graph breaks" if error is None else self.classify_failure(samples, compiled, error)
        ] += 1

    def classify_failure(self, samples, compiled, error):
        value_error = self.find_mismatch(compiled, samples, strides=False)
        torch.compiler.reset()
        baseline = torch.compile(self.select_function(samples), backend="aot_eager", dynamic=self.dynamic)
        # The layout modes require eager's real strides, even where torch traces others.
        if self.find_mismatch(baseline, samples, strides=value_error is None and not self.job.layouts) is not None:
            return "aot_eager is wrong too"
        error = value_error or error
        self.failures.append(
            f"{describe_samples(samples)}: {type(error).__name__}: {' '.join(str(error).split())[:500]}"
        )
        return "wrong"
