"""Only the `compat` packages refer to private names of torch."""

import ast
import re

import pytest

from tests.source_names import find_dotted_names, get_package, resolve_imports
from tests.support import REPOSITORY_ROOT

# An ATen operator may have a leading underscore. It appears in graphs all the same.
PRIVATE_NAME = re.compile(r"torch\.(?!ops\.)(.*\.)?_[^_]")


def find_private_names(source, package):
    tree = ast.parse(source)
    imports = resolve_imports(tree, package)
    modules = (alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names)
    return sorted(filter(PRIVATE_NAME.match, {*modules, *imports.values(), *find_dotted_names(tree, imports)}))


def test_private_torch_names_are_used_only_in_compat():
    violations = {}
    for path in (*REPOSITORY_ROOT.glob("lowering/**/*.py"), *REPOSITORY_ROOT.glob("torch_backend/**/*.py")):
        package = get_package(path.relative_to(REPOSITORY_ROOT))
        if "compat" not in package and (names := find_private_names(path.read_text(), package)):
            violations[str(path.relative_to(REPOSITORY_ROOT))] = names
    assert not violations


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "import torch; torch._C._increment_version",
        "from torch.utils import _pytree as pytree",
        "from torch.autograd import profiler; profiler._is_profiler_enabled",
    ],
)
def test_a_private_name_is_detected(source):
    assert find_private_names(source, ("uopc",))
