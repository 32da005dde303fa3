"""The package works outside the checkout. pip builds a wheel from a clone, as it does for `git+file://`."""

import os
import subprocess
import sys
import sysconfig

import pytest

from tests.support import REPOSITORY_ROOT

PACKAGES = {"torch_backend": "uopc", "lowering": "uopc/lowering", "codegen": "uopc/codegen"}

USAGE_SCRIPT = """
import sys, torch
def function(x): return (x * 2).softmax(-1)
x = torch.randn(5, 67)
torch.testing.assert_close(torch.compile(function, backend="uopc")(x), function(x))
import uopc
assert uopc.statistics().kernels == 1
paths = [module.__file__ for name, module in sys.modules.items() if name.split(".")[0] == "uopc"]
assert all(path.startswith(sys.argv[1]) for path in paths), paths
"""


@pytest.mark.skipif(not (REPOSITORY_ROOT / ".git").exists(), reason="this is not a git checkout")
def test_an_install_from_git_is_complete_and_works(tmp_path):
    target = tmp_path / "site packages"
    url = f"git+{REPOSITORY_ROOT.as_uri()}"
    install = ["pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", target, url]
    subprocess.run([sys.executable, "-m", *install], check=True)

    assert {path.name.partition("-")[0] for path in target.iterdir()} == {"uopc", "bin"}
    for directory, package in PACKAGES.items():
        names = subprocess.check_output(
            ["git", "ls-tree", "-r", "--name-only", "HEAD"], cwd=REPOSITORY_ROOT / directory, text=True
        )
        assert [name for name in names.splitlines() if not (target / package / name).exists()] == []

    # Without `site`, the editable install's hook into the checkout is not loaded.
    search_path = os.pathsep.join((str(target), sysconfig.get_path("purelib")))
    environment = {**os.environ, "PYTHONPATH": search_path, "UOPC_CACHE_DIR": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-S", "-c", USAGE_SCRIPT, target], check=True, cwd=tmp_path, env=environment)
