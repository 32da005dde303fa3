"""The disk cache under crashes, corruption, concurrency and untrusted directories."""

import errno
import grp
import os
import pwd
import signal
import subprocess
import sys

import pytest
import torch

import uopc
from tests.support import assert_same
from uopc.codegen.toolchain import ToolchainError, cache, cc
from uopc.codegen.toolchain.host import list_host_isas

KEY = cache.compute_digest("key")


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    cache_directory = tmp_path / "a parent" / 'the "cache" $HOME'
    monkeypatch.setenv("UOPC_CACHE_DIR", str(cache_directory))
    return cache_directory


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(cache.log, "warning", lambda message, *values: messages.append(message % values))
    return messages


def start_python(source, *arguments):
    return subprocess.Popen([sys.executable, "-c", source, *map(str, arguments)])


def compile_and_compare():
    """Return whether the whole graph came from the cache."""

    def compute_result(x):
        return (x * 3).softmax(-1)

    torch.compiler.reset()
    x, before = torch.randn(5, 67), uopc.statistics().cached_graphs
    assert_same(torch.compile(compute_result, backend="uopc")(x), compute_result(x))
    return uopc.statistics().cached_graphs > before


def get_used_bytes(cache_directory):
    return sum(path.stat().st_blocks * 512 for path in cache_directory.glob("*.uopc"))


FILL_SCRIPT = """
import random, sys
from uopc.codegen.toolchain import cache, cc
for n in range(3):
    assert cc.load_library(cc.link_objects([cc.compile_c(f"int answer(void) {{ return {n}; }}")])).answer() == n
rng = random.Random(sys.argv[1])
for _ in range(300):
    n = rng.randrange(100)
    assert cache.get_or_build(cache.compute_digest(n), lambda: bytes([n]) * 500 * n) == bytes([n]) * 500 * n
"""


def test_eight_processes_fill_one_cache_past_its_limit(cache_directory, monkeypatch):
    monkeypatch.setenv("UOPC_CACHE_MB", "1")
    assert [process.wait() for process in [start_python(FILL_SCRIPT, seed) for seed in range(8)]] == [0] * 8
    assert 0 < get_used_bytes(cache_directory) <= 1 << 20
    assert not list(cache_directory.glob("partial-*"))


def test_a_process_killed_while_writing(cache_directory):
    script = "import os, sys; from uopc.codegen.toolchain import cache\n"
    script += "os.replace = lambda *_: os.kill(os.getpid(), 9); cache.write_content(sys.argv[1], bytes(9999))"
    assert start_python(script, KEY).wait() == -signal.SIGKILL
    assert cache.get_or_build(KEY, lambda: b"again") == cache.read_content(KEY) == b"again"
    cache.trim_entries(0)
    assert not list(cache_directory.glob("*.uopc"))  # The partial file is deleted too.


DAMAGE = {
    "emptied": lambda content, other: b"",
    "truncated": lambda content, other: content[: len(content) // 2],
    "altered": lambda content, other: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
    "swapped": lambda content, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_entries_are_rebuilt(cache_directory, damage):
    assert not compile_and_compare()
    contents = {path: path.read_bytes() for path in cache_directory.glob("*.uopc")}
    for index, (path, content) in enumerate(contents.items()):
        path.write_bytes(DAMAGE[damage](content, list(contents.values())[index - 1]))
    assert not compile_and_compare()
    assert compile_and_compare()


FULL_DISK_SCRIPT = """
import resource, sys
from uopc.codegen.toolchain import cache
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
assert cache.get_or_build(sys.argv[1], lambda: bytes(5000)) == bytes(5000)
"""


def test_a_write_that_runs_out_of_space_leaves_no_partial_file(cache_directory):
    assert start_python(FULL_DISK_SCRIPT, KEY).wait() == 0
    assert not list(cache_directory.glob("*.uopc"))


BAD_DISKS_SCRIPT = """
import os, subprocess, sys, torch
full, frozen = sys.argv[1:]
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4k,mode=700", "none", full], check=True)
subprocess.run(["mount", "-t", "tmpfs", "-o", "ro,mode=700", "none", frozen], check=True)
del os.environ["UOPC_CACHE_DIR"]
x = torch.randn(5, 67)
for home in (full, frozen, os.path.join(frozen, "missing")):
    os.environ.update(HOME=home, XDG_CACHE_HOME="")
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(lambda x: x.softmax(-1), backend="uopc")(x), x.softmax(-1))
"""


def test_homes_that_are_really_full_read_only_or_missing(tmp_path):
    if subprocess.run(["unshare", "-rm", "mount", "-t", "tmpfs", "none", tmp_path], check=False).returncode:
        pytest.skip("this user cannot mount a file system of their own")
    homes = [tmp_path / "full", tmp_path / "frozen"]
    for home in homes:
        home.mkdir()
    command = ["unshare", "-rm", sys.executable, "-c", BAD_DISKS_SCRIPT, *homes]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    assert os.strerror(errno.ENOSPC) in process.stderr
    assert os.strerror(errno.EROFS) in process.stderr


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_gives_one_warning(code, monkeypatch, warnings):
    def raise_error(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(cache.tempfile, "mkstemp", raise_error)
    assert not compile_and_compare()
    (warning,) = warnings
    assert os.strerror(code) in warning


def test_without_temporary_space_a_cache_hit_works_and_a_miss_raises(tmp_path, monkeypatch):
    def raise_error(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    compile_and_compare()
    monkeypatch.setattr(cc.tempfile, "TemporaryDirectory", raise_error)
    assert compile_and_compare()
    monkeypatch.setenv("UOPC_CACHE_DIR", str(tmp_path / "cold"))
    with pytest.raises(RuntimeError, match=r"uopc could not compile kernel .* No space left on device"):
        compile_and_compare()


@pytest.mark.parametrize("home", [os.devnull, None], ids=["unwritable", "unknown"])
def test_without_a_home(home, monkeypatch):
    def raise_key_error(_):
        raise KeyError

    for name in ("UOPC_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    if home:
        monkeypatch.setenv("HOME", home)
    else:
        monkeypatch.setattr(pwd, "getpwuid", raise_key_error)
    assert cc.load_library(cc.link_objects([cc.compile_c("int answer(void) { return 42; }")])).answer() == 42
    assert cache.get_or_build(KEY, lambda: b"made") == b"made"
    assert cache.read_content(KEY) is None


@pytest.mark.skipif(len(list_host_isas()) < 2, reason="this processor runs one instruction set")
def test_different_processors_share_a_directory_but_no_code(monkeypatch):
    restored = []
    for isa in (list_host_isas()[0], list_host_isas()[-1]) * 2:
        monkeypatch.setenv("UOPC_ISA", isa)
        restored.append(compile_and_compare())
    assert restored == [False, False, True, True]


def test_one_source_is_compiled_for_each_architecture():
    assert cc.compile_c("int x;", "x86_64") != cc.compile_c("int x;", "aarch64")


@pytest.mark.parametrize(("level", "mode"), [(0, 0o777), (0, 0o1777), (1, 0o777), (2, 0o703)])
def test_a_directory_that_others_can_write_is_not_used(cache_directory, level, mode, warnings):
    cache.write_content(KEY, b"theirs")
    (shared := [cache_directory, *cache_directory.parents][level]).chmod(mode)
    assert cache.get_or_build(KEY, lambda: b"ours") == b"ours"
    assert f"another user can write to {shared}" in warnings[0]


def test_a_symlink_to_an_untrusted_directory_is_not_used(cache_directory, tmp_path, monkeypatch):
    cache.write_content(KEY, b"theirs")
    (tmp_path / "link").symlink_to(cache_directory)
    monkeypatch.setenv("UOPC_CACHE_DIR", str(tmp_path / "link"))
    assert cache.read_content(KEY) == b"theirs"
    cache_directory.parent.chmod(0o777)
    assert cache.read_content(KEY) is None


def test_a_sticky_parent_is_safe_and_a_writable_entry_is_not(cache_directory):
    cache.write_content(KEY, b"ours")
    cache_directory.parent.chmod(0o1777)
    assert cache.read_content(KEY) == b"ours"
    (cache_directory / f"{KEY}.uopc").chmod(0o666)
    assert cache.read_content(KEY) is None


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change a file's owner")
@pytest.mark.parametrize("level", range(3))
def test_an_entry_or_directory_of_another_user_is_not_used(cache_directory, level):
    cache.write_content(KEY, b"theirs")
    os.chown([cache_directory / f"{KEY}.uopc", cache_directory, cache_directory.parent][level], 54321, -1)
    assert cache.read_content(KEY) is None


@pytest.mark.parametrize("umask", [0o002, 0])
def test_created_directories_are_private_under_any_umask(cache_directory, umask):
    previous = os.umask(umask)
    try:
        cache.write_content(KEY, b"ours")
    finally:
        os.umask(previous)
    assert cache.read_content(KEY) == b"ours"
    assert all(
        path.stat().st_mode & 0o077 == 0
        for path in (cache_directory.parent, cache_directory, *cache_directory.iterdir())
    )


def test_a_group_may_write_only_if_it_is_the_users_own(cache_directory, monkeypatch):
    user = pwd.getpwuid(os.geteuid())
    cache.write_content(KEY, b"ours")
    cache_directory.chmod(0o775)
    for name, members, content in ((user.pw_name, [], b"ours"), (user.pw_name, ["other"], None), ("staff", [], None)):
        group = grp.struct_group((name, "x", user.pw_gid, members))
        monkeypatch.setattr(grp, "getgrgid", lambda _, group=group: group)
        assert cache.read_content(KEY) == content


def test_the_size_limit_holds_after_every_write(cache_directory, monkeypatch):
    monkeypatch.setenv("UOPC_CACHE_MB", "1")
    cache.write_content(KEY, b"in use")
    (cache_directory / "notes.txt").write_text("not ours")
    for n in range(400):
        os.utime(cache_directory / f"{KEY}.uopc", (2**31, 2**31))  # As a read would, but without ties.
        cache.write_content(cache.compute_digest(n), bytes((10, 30_000, 10, 2_000_000, 10)[n % 5]))
        assert get_used_bytes(cache_directory) <= 1 << 20
    assert get_used_bytes(cache_directory) > 1 << 19
    assert cache.read_content(KEY) == b"in use"
    assert (cache_directory / "notes.txt").exists()


def test_an_invalid_size_limit_is_rejected(monkeypatch):
    monkeypatch.setenv("UOPC_CACHE_MB", "1G")
    with pytest.raises(ToolchainError, match="UOPC_CACHE_MB must be a whole number of megabytes, not '1G'"):
        cache.write_content(KEY, b"")


def test_libraries_load_independently_and_leak_no_descriptor():
    before = len(os.listdir("/proc/self/fd"))
    libraries = [
        cc.load_library(cc.link_objects([cc.compile_c(f"int answer(void) {{ return {n}; }}")])) for n in (1, 2, 1)
    ]
    assert [library.answer() for library in libraries] == [1, 2, 1]
    assert len(os.listdir("/proc/self/fd")) <= before
