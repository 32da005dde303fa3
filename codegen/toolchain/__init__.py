"""Compiles source text to machine code, and caches the result on disk."""


class ToolchainError(RuntimeError):
    """A compiler is missing or failed, or the cache cannot be trusted."""
