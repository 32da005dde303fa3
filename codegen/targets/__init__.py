"""The code generation targets. Each combines a heuristic, a mapping, a dialect and a toolchain."""
