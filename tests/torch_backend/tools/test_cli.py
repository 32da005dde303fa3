"""The `uopc` command."""

import subprocess
import sys
from pathlib import Path

import pytest

from uopc.codegen.toolchain import cache
from uopc.tools import demo
from uopc.tools.cli import main


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("UOPC_CACHE_DIR", str(tmp_path))


def test_the_installed_command_shows_and_clears_only_the_cache(tmp_path):
    def run_command(*arguments):
        command = [Path(sys.executable).with_name("uopc"), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    cache.write_content(cache.compute_digest("entry"), bytes(1 << 20))
    (tmp_path / "notes.txt").write_text("not uopc's")
    assert run_command("cache").startswith(f"{tmp_path}: 1 entries, 1.0 MB")
    assert "Cleared" in run_command("cache", "clear")
    assert ": 0 entries" in run_command("cache", "show") and (tmp_path / "notes.txt").exists()


@pytest.mark.quick
def test_bad_commands_and_settings(monkeypatch, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["cache", "purge"])
    monkeypatch.setenv("UOPC_CACHE_MB", "lots")
    assert main(["cache"]) == 1 and "UOPC_CACHE_MB must be" in capsys.readouterr().err


def test_the_doctor_passes_a_working_machine(capsys):
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert "matches eager" in output and "FAIL" not in output


@pytest.mark.parametrize(
    ("variable", "value", "subject"),
    [
        ("UOPC_CC", "/no/such/compiler", "C compiler"),
        ("UOPC_CC", "false", "C compiler"),
        ("UOPC_ISA", "mmx", "processor"),
        ("UOPC_CACHE_DIR", "/dev/null/cache", "cache"),
    ],
)
def test_doctor_reports_the_fix(monkeypatch, capsys, variable, value, subject):
    monkeypatch.setenv(variable, value)
    assert main(["doctor"]) == 1
    remedy = capsys.readouterr().out.partition(f"FAIL  {subject}")[2].partition("Remedy: ")[2].splitlines()[0]
    assert variable in remedy


def test_the_demo_runs_without_inductor(monkeypatch, capsys):
    def compile_without_inductor(model, x, backend, compile_with=demo._compile_model):
        if backend == "inductor":
            raise RuntimeError("no C++ compiler")
        return compile_with(model, x, backend)

    for name, value in {"LAYERS": 1, "TOKENS": 5, "REPETITIONS": 1, "_compile_model": compile_without_inductor}.items():
        monkeypatch.setattr(demo, name, value)
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    assert "matches eager's" in output and "skipped: no C++ compiler" in output
