"""An export inside an application that forks, pins threads, changes floating-point modes or loads other exports."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import uopc
from benchmarks.exported.standalone import QEMU
from uopc.codegen.toolchain import cc, host
from uopc.codegen.toolchain.host import get_host_isa

TEST_DIRECTORY = Path(__file__).parent
CPUS = sorted(os.sched_getaffinity(0))
SIZE = 1 << 20
requires_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the test needs an x86 host")
requires_two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="the test needs two CPUs")


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(SIZE))

    def forward(self, x):
        self.count += 1
        return x * 0.3, self.count.clone()


def export_counter(directory, instruction_sets):
    return uopc.export(Counter(), directory, (torch.ones(SIZE),), instruction_sets=instruction_sets, threads=4)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return export_counter(tmp_path_factory.mktemp("counter"), "x86_64" if platform.machine() == "x86_64" else "neon")


def build_application(directory, executable, *flags):
    source = TEST_DIRECTORY / "host_process.c"
    library_flags = "-I", directory, "-L", directory, "-lmodel", "-pthread", "-lm", "-ldl"
    subprocess.run(["gcc", source, *library_flags, *flags, "-o", executable], check=True)
    return executable


@pytest.fixture(scope="module")
def application(directory, tmp_path_factory):
    return build_application(directory, tmp_path_factory.mktemp("application") / "main")


def run_application(command, directory, *arguments, check=True, **variables):
    environment = {**os.environ, "LD_LIBRARY_PATH": str(directory), "UOPC_ISA": "", **variables}
    process = subprocess.run(
        [*command, directory, *arguments], env=environment, capture_output=True, text=True, check=False
    )
    assert process.returncode == 0 or not check, process
    return process.stdout.splitlines()


def rebuild_library(directory, destination, *make_arguments):
    shutil.copytree(directory, destination)
    subprocess.run(["make", "-s", "-C", destination / "source", "CC=gcc", *make_arguments], check=True)
    (destination / "source/libmodel.so").replace(destination / "libmodel.so")
    return destination


def test_a_fork_during_a_run_gives_the_child_consistent_state(application, directory):
    run_application([application], directory, "fork")


def test_a_fork_after_dlclose_calls_no_unloaded_handler(application, directory, tmp_path):
    run_application([application], directory, "unload", shutil.copy(directory / "libmodel.so", tmp_path))


def test_workers_use_the_callers_floating_point_mode(application, directory):
    run_application([application], directory, "float-modes")


@requires_x86
def test_workers_use_the_callers_floating_point_mode_on_arm(tmp_path):
    directory = export_counter(tmp_path / "export", "neon")
    includes = {name: (directory / name).read_bytes() for name in ("model.h", "libmodel.so")}
    source = {"main.c": (TEST_DIRECTORY / "host_process.c").read_bytes()}
    flags = "-O1", "-UNDEBUG", "-frounding-math", "-L.", "-lmodel"
    executable = tmp_path / "main"
    executable.write_bytes(cc.run_tool(cc.get_hosted_command("aarch64"), source, includes, flags))
    executable.chmod(0o700)
    run_application([*QEMU, executable], directory, "float-modes")


def test_torch_compile_workers_use_the_callers_floating_point_mode():
    x, thread_count = torch.full((SIZE * 4,), 1e-39), torch.get_num_threads()
    try:
        torch.set_num_threads(2)
        scale = torch.compile(lambda x: x * 0.3, backend="uopc")
        assert scale(x).view(torch.int32).all()
        torch.set_flush_denormal(True)
        assert not any(scale(x).view(torch.int32).any() for _ in range(20))
        torch.set_flush_denormal(False)
        assert (x * 0.3).view(torch.int32).all()  # The driver restored the mode of torch's threads.
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(thread_count)


@requires_two_cpus
def test_workers_do_not_inherit_a_pinned_callers_affinity(application, directory):
    assert set(run_application([application], directory, "pinned-caller")) == {str(len(CPUS))}


@requires_two_cpus
@pytest.mark.parametrize("variables", [{"OMP_PROC_BIND": "close"}, {"OMP_PLACES": "threads"}])
def test_workers_ignore_openmp_binding_and_respect_taskset(directory, tmp_path, variables):
    application = build_application(directory, tmp_path / "main", "-Wl,--no-as-needed", "-lgomp")
    assert set(run_application([application], directory, "workers", **variables)) == {str(len(CPUS))}
    restricted = ["taskset", "-c", str(CPUS[-1]), application]
    assert run_application(restricted, directory, "workers", **variables) == []
    assert run_application(restricted, directory, "workers", "3", **variables) == ["1", "1"]


PINNED_BY_TORCH = """
import os, runpy, sys, numpy
run = runpy.run_path(sys.argv[1] + "/model.py")["load"]()
import torch
assert len(os.sched_getaffinity(0)) == 1
threads = set(os.listdir("/proc/self/task"))
run(numpy.ones(1 << 20, numpy.float32))
print(*(len(os.sched_getaffinity(int(thread))) for thread in set(os.listdir("/proc/self/task")) - threads), sep="\\n")
"""


@requires_two_cpus
def test_workers_ignore_the_binding_of_torchs_openmp(directory):
    command = [sys.executable, "-c", PINNED_BY_TORCH]
    assert set(run_application(command, directory, OMP_PROC_BIND="close", OMP_PLACES="threads")) == {str(len(CPUS))}


@pytest.fixture(scope="module")
def mock_directory(directory, tmp_path_factory):
    """Return a rebuilt export whose runtime reads cgroups below the working directory."""
    flags = "-DFILESYSTEM_ROOT='\".\"'"
    return rebuild_library(directory, tmp_path_factory.mktemp("mock") / "export", f"CFLAGS=-O0 {flags}")


V2_MOUNT = "30 20 0:26 / /mnt/c\\040groups rw shared:4 - cgroup2 cgroup2 rw"
V1_MOUNTS = (
    "31 20 0:27 /docker/a /mnt/set rw - cgroup cgroup rw,cpuset\n"
    "32 20 0:28 /docker/a /mnt/cpu rw - cgroup cgroup rw,cpu,cpuacct"
)
V1_FILES = {"mnt/cpu/b/cpu.cfs_period_us": "100000", "mnt/set/b/cpu.max": "1 1"}
QUOTAS = {
    "v2 container": ("0::/", "", {"sys/fs/cgroup/cpu.max": "100000 100000"}, 1),
    "v2 rounded up": ("0::/a", V2_MOUNT, {"mnt/c groups/a/cpu.max": "250000 100000"}, 3),
    "v2 unlimited": ("0::/a", V2_MOUNT, {"mnt/c groups/a/cpu.max": "max 100000", "mnt/cpu.max": "1 1"}, 0),
    "v2 ancestor": (
        "0::/a/b:c/d",
        V2_MOUNT,
        {"mnt/c groups/a/cpu.max": "5000 10000", "mnt/c groups/a/b:c/d/cpu.max": "800000 100000"},
        1,
    ),
    "v2 malformed": ("garbage\n0::/", V2_MOUNT, {"mnt/c groups/cpu.max": "100000 0"}, 0),
    "v1 subtree": (
        "3:cpuset:/docker/a/b\n2:cpu,cpuacct:/docker/a/b",
        V1_MOUNTS,
        {**V1_FILES, "mnt/cpu/b/cpu.cfs_quota_us": "400000"},
        4,
    ),
    "v1 unlimited": ("2:cpu,cpuacct:/docker/a/b", V1_MOUNTS, {**V1_FILES, "mnt/cpu/b/cpu.cfs_quota_us": "-1"}, 0),
}


@pytest.mark.parametrize("case", QUOTAS)
def test_the_cgroup_quota_limits_the_default_thread_count(application, mock_directory, tmp_path, monkeypatch, case):
    groups, mounts, files, quota = QUOTAS[case]
    for name, text in {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.chdir(tmp_path)
    assert run_application([application], mock_directory, "quota") == [str(quota)]
    if quota == 1:
        assert run_application([application], mock_directory, "workers") == []
        assert len(run_application([application], mock_directory, "workers", "2")) == 1
        run, threads = uopc.load(mock_directory), set(os.listdir("/proc/self/task"))
        run(torch.empty(SIZE))
        assert set(os.listdir("/proc/self/task")) <= threads
    elif len(CPUS) > 1:
        assert run_application([application], mock_directory, "workers")


def test_two_libraries_with_one_name_call_their_own_functions(application, directory, tmp_path):
    original = uopc.export(nn.ReLU(), tmp_path / "original", (torch.ones(3),), instruction_sets=get_host_isa())
    run_application([application], directory, "interpose", original)
    run_application([application], directory, "interpose", rebuild_library(original, tmp_path / "rebuilt"))


@requires_x86
@pytest.mark.parametrize("feature", [None, "avx", "bmi1", "abm", "popcnt", "cx16", "lahf-lm", "movbe"])
def test_each_feature_that_the_compiler_flags_imply_is_required(application, directory, feature):
    command = ["qemu-x86_64", "-cpu", f"Haswell,-{feature}" if feature else "Haswell", application]
    # glibc's own string functions assume BMI1 wherever there is AVX2.
    variables = {"GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX2"}
    (line,) = run_application(command, directory, "instruction-set", check=False, **variables)
    assert line.startswith("this processor has none of the model's instruction sets" if feature else "avx2")


@requires_x86
def test_the_export_and_torch_compile_prefer_the_same_instruction_set(application, directory, tmp_path, monkeypatch):
    shutil.copy(directory / "weights.safetensors", tmp_path)
    shutil.copytree(directory / "source", tmp_path / "source")
    flags = "-O0", "-w", "-fPIC", "-shared", "-include", TEST_DIRECTORY / "mock_cpuid.h"
    kernels = tmp_path / "kernels.c"  # No kernel runs, so stubs stand in for them.
    declarations = (line for line in (tmp_path / "source/program.h").read_text().splitlines() if line[:8] == "Kernel k")
    kernels.write_text("".join(f"void {line[7:-1]}(void) {{}}\n" for line in declarations))
    subprocess.run(["gcc", *flags, tmp_path / "source/runtime.c", kernels, "-o", tmp_path / "libmodel.so"], check=True)

    def select_isa(vendor, max_subleaf, **variables):
        variables |= {"MOCK_VENDOR": vendor, "MOCK_MAX_SUBLEAF": str(max_subleaf)}
        return run_application([application], tmp_path, "instruction-set", **variables)[0]

    for vendor, vendor_id, expected in (("AMD", "AuthenticAMD", "avx512bf16"), ("Intel", "GenuineIntel", "avx512vnni")):
        cpuinfo = {vendor_id, *host.FEATURES["avx512bf16"]}
        monkeypatch.setattr(host, "_read_cpuinfo", lambda *_, cpuinfo=cpuinfo: cpuinfo)
        assert select_isa(vendor, 1) == host.list_host_isas.__wrapped__()[0] == expected
    assert select_isa("Intel", 1, UOPC_ISA="avx512bf16") == "avx512bf16"
    assert select_isa("AMD", 0) == "avx512vnni"
