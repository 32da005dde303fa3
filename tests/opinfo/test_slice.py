"""A seeded slice of PyTorch's operator database. `python -m tests.opinfo` runs all of it."""

import subprocess
import sys

from tests.support import DEVICE, REPOSITORY_ROOT


def test_slice_of_the_operator_database():
    command = [sys.executable, "-m", "tests.opinfo", "--sample", "60", "--limit", "1", "--device", DEVICE]
    run = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "60 jobs, 0 failed" in run.stdout
