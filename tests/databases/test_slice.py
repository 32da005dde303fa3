"""A small, seeded slice of the databases. `python -m tests.databases` runs all of them."""

import subprocess
import sys

from tests.support import REPOSITORY_ROOT


def test_an_entry_of_each_database():
    entries = r"^(nn\.BatchNorm1d|RMSprop|NumpyMulAutogradFunction|NumpySortCustomOp|cond\.simple)$"
    command = [sys.executable, "-m", "tests.databases", "--only", entries, "--limit", "1", "--seed", "0"]
    process = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout + process.stderr
    *totals, summary = process.stdout.splitlines()[-6:]
    assert summary == "5 entries, 0 failed."
    assert all("'match':" in total for total in totals), process.stdout
