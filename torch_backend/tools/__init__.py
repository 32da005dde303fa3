"""Diagnostic tools for users: `uopc.explain`, `uopc.check` and the `uopc` command."""
