"""The errors that an export raises."""


class ExportError(RuntimeError):
    """The program cannot be exported. The output directory is unchanged."""


class TrainingModeError(ExportError):
    """The program's result depends on training mode."""
