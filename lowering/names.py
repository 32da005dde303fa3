"""Name a kernel after its most expensive operator and the operators that follow it."""

from __future__ import annotations

import re

from .plan import Kernel

MAX_TRAILING_OPERATORS = 2  # The number of later operators in the name.
_COSTLIEST_FIRST = (
    r"attention",
    r"convolution|(mm|mv|dot)(_|$)|linear",
    r"norm|softmax|sort|topk|median|cum|loss|pool|dist|bag|sampl",
    r"^(nan)?(sum|mean|var|std|prod|logsumexp|a(rg)?m(ax|in)|max|min|any|all)(_|$)",
    r"exp($|2|m)|log($|\d|it|add|_)|sig|[gs][ei]lu|mish|soft|erf|gamma|bessel|pow|sin|cos|tan",
    r"index|gather|scatter|embedding",
)
_COPY_OPERATORS = {"clone", "copy", "to_copy", "convert_element_type"}  # Named only if there is no other operator.


def _strip_qualifiers(operator: str) -> str:
    """Return the name in `namespace.name.overload`, or `operator` itself if it is not qualified."""
    return operator.split(".")[1] if "." in operator else operator


def build_kernel_name(kernel: Kernel) -> str:
    operators = (_strip_qualifiers(origin.operator) for origin in kernel.origins)
    words = list(dict.fromkeys(re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_") for name in operators))
    words = [word for word in words if word not in _COPY_OPERATORS] or words
    matches = (index for pattern in _COSTLIEST_FIRST for index, word in enumerate(words) if re.search(pattern, word))
    first = next(matches, max(len(words) - 1 - MAX_TRAILING_OPERATORS, 0))
    return "_".join(("uopc", *words[first : first + 1], *words[first + 1 :][-MAX_TRAILING_OPERATORS:]))
