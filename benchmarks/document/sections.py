"""The measurements on the performance page."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Section:
    title: str
    arguments: str  # For `python -m benchmarks`, in shell syntax.
    in_summary: bool = True  # Whether its ratios belong in the summary and in the table of slower rows.
    has_chart: bool = False


# In order of importance, since a run may stop at its timeout. Every shard starts at row 0, so that no result
# influences which rows are shown.
SECTIONS = {
    "winograd": Section(
        "Winograd's algorithm",
        """engines steps --only 'resnet|image decoder' --options '{"winograd": true}' """
        "--peers eager uopc-default --seconds 1 --seed 1",
        in_summary=False,
    ),
    "engines": Section("Inference engines", "engines --peers openvino onnxruntime --seconds 1"),
    "kernels": Section("Fused kernels", "kernels", has_chart=True),
    "training": Section("Training of single layers", "training", has_chart=True),
    "attention": Section("Attention", "attention", has_chart=True),
    "matmul": Section("Matrix multiplication", "matmul --peers eager", has_chart=True),
    "conv": Section("Convolution", "conv --peers eager", has_chart=True),
    "overhead": Section("Call overhead", "overhead --peers eager", has_chart=True),
    "models": Section("`transformers` models", "models --shard 0/6 --seconds 1"),
    "steps": Section("Training of whole models", "steps --shard 0/4 --seconds 2 --seed 1"),
    "ragged": Section("Ragged workloads", "ragged --shard 0/5 --seconds 0.4"),
    # Without a bfloat16 instruction, eager is so slow that these ratios would inflate a mean.
    "narrow": Section(
        "bfloat16 and quantised weights", "narrow --shard 0/6 --dtype bfloat16 --peers eager", in_summary=False
    ),
    "compile": Section("First call", "compile --shard 0/4", in_summary=False),
}
