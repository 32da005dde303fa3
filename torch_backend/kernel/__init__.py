"""User-defined kernels and lowerings, written as Python loops: `import uopc.kernel as uk`.

The user's function is traced on the symbolic scalars of `values.py` and the buffers of `buffers.py`, inside the loops
of `loops.py`. `stores.py` converts the traced statements to IR. `definition.py` compiles and calls that IR, whereas
`lowerings.py` passes it to the fuser.
"""

from uopc.codegen.schedule import Handle, IllegalSchedule, Schedule

from .buffers import Buffer
from .definition import Kernel, define
from .loops import dot, prod
from .loops import max_ as max
from .loops import min_ as min
from .loops import range_ as range
from .loops import sum_ as sum
from .lowerings import compute, lowering
from .trace import KernelError
from .values import Value, cos, erf, exp, log, math, maximum, minimum, sigmoid, sin, sqrt, tanh, where

__all__ = [
    "Buffer", "Handle", "IllegalSchedule", "Kernel", "KernelError", "Schedule", "Value",
    "compute", "cos", "define", "dot", "erf", "exp", "log", "lowering", "math", "max", "maximum", "min", "minimum",
    "prod", "range", "sigmoid", "sin", "sqrt", "sum", "tanh", "where",
]  # fmt: skip
