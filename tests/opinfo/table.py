"""Writes the page that says which float32 operators run with no ATen computation."""

import textwrap

import torch

from .jobs import CALL_MODES, format_flag

PAGE = """\
# Operators

**{share:.1%}** of the operators in PyTorch's operator database (`op_db`) run in float32 with no ATen computation, only
generated kernels and views: {generated} of the {total} that eager runs on `{device}`. The others give eager's result
too, by calling ATen for the parts listed below. `uopc.explain` shows the same for any function.

This page is written by the command below, with torch {version}. An operator counts only if none of its inputs in that
run needed ATen in the forward pass.

```sh
python -m tests.opinfo {flags} --table docs/operators.md
```

## Checking against eager

`python -m tests.opinfo` runs every input of every operator in float32, float64, bfloat16, float16, int64, uint8 and
bool: unchanged, with gradients, non-contiguous, and with `dynamic=True`. Values, dtypes, shapes, strides and changes
to inputs must be eager's wherever `aot_eager`'s are. There is no list of expected failures. `--help` shows how to run
a part, to share the work among processes and to rerun only what failed. `make test` runs a seeded slice.

Three more modes change the inputs' layouts: `--transposed`, `--channels-last` and `--expanded`. There the
[strides](numerics.md#strides) must be real eager's, even where `aot_eager`'s are not. `--traced` compares only strides,
and runs neither Dynamo nor a compiler, so this covers every operator in a few minutes:

```sh
python -m tests.opinfo --traced --transposed --dtypes float32 int64 --limit 3
```

## With no ATen computation

{names}

## With ATen calls

"A graph break" means that Dynamo does not capture the whole call. One input that needs ATen puts an operator here.
These are generated in their common forms, on a CPU:

| Operator | Generated | Left to ATen |
|---|---|---|
| `topk` | Up to 128, sorted | The rest, and [rows with a tie](ragged.md) |
| `histc` | Up to 256 bins over a given range, with up to 2²⁰ elements times bins | The rest, and 16-bit floats |
| `segment_reduce` | Along the first dimension, with its gradient | The rest, 16-bit floats, and `prod`'s gradient |

| Operator | Left to ATen |
|---|---|
{rows}
"""


def write_table(path, records, options):
    fallbacks_by_operator = {}
    for record in records:
        if list(record["dtypes"]) == ["float32"] and record["inputs"].keys() - {"eager raises"}:
            fallbacks = fallbacks_by_operator.setdefault(record["operator"], set())
            fallbacks.update(f"`{name.split('.')[1]}`" if "." in name else name.strip("()") for name in record["aten"])
    if not fallbacks_by_operator:
        raise SystemExit("--table requires float32 in --dtypes.")
    generated = sorted(name for name, fallbacks in fallbacks_by_operator.items() if not fallbacks)
    flags = ["--dtypes float32", *(format_flag(mode) for mode in CALL_MODES if getattr(options, mode))]
    if options.limit:
        flags.append(f"--limit {options.limit}")
    path.write_text(
        PAGE.format(
            total=len(fallbacks_by_operator),
            generated=len(generated),
            share=len(generated) / len(fallbacks_by_operator),
            device=options.device,
            version=torch.__version__,
            flags=" ".join(flags),
            names=textwrap.fill(", ".join(f"`{name}`" for name in generated), 120),
            rows="\n".join(
                f"| `{name}` | {', '.join(sorted(fallbacks_by_operator[name]))} |"
                for name in sorted(fallbacks_by_operator)
                if fallbacks_by_operator[name]
            ),
        )
    )
