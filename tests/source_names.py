"""Resolves the dotted names in Python source, for tests of what each layer may use."""

import ast
import re

GLOBAL_STATE = re.compile(
    r"""
      torch\.(backends|cuda|cpu|accelerator|version|__version__|__config__|compiler|utils\.deterministic)\b
    | torch\.(.*\.)?(_?get_|are_|_are_|is_\w+_enabled|_?config\b)
    | os\.(environ|getenv|sched_getaffinity|cpu_count|process_cpu_count)
    | (platform|time|random|locale)\.
    | sys\.(platform|flags|argv)
    | uopc\.codegen\.toolchain\.(host|triton\.is_installed)
    """,
    re.VERBOSE,
)


def resolve_imports(tree, package):
    """Return the absolute dotted name that each imported name stands for."""
    imports = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports |= {alias.asname: alias.name for alias in node.names if alias.asname}
        elif isinstance(node, ast.ImportFrom):
            parent = package[: len(package) + 1 - node.level] if node.level else ()
            prefix = (*parent, node.module) if node.module else parent
            imports |= {alias.asname or alias.name: ".".join((*prefix, alias.name)) for alias in node.names}
    return imports


def find_dotted_names(tree, imports):
    """Return the absolute dotted names that `tree` refers to, with their prefixes."""
    names = set()
    for node in ast.walk(tree):
        attributes = []
        while isinstance(node, ast.Attribute):
            attributes.insert(0, node.attr)
            node = node.value
        if isinstance(node, ast.Name):
            names.add(".".join((imports.get(node.id, node.id), *attributes)))
    return names


def get_package(path):
    """Return the installed package, as a tuple, of the source file at the repository-relative `path`."""
    top, *subpackages = path.parent.parts
    return ("uopc", *subpackages) if top == "torch_backend" else ("uopc", top, *subpackages)
