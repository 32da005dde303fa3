"""The disk cache. It is disposable: an entry that is missing, damaged or cannot be written is rebuilt.

It holds code, so it is used only in a directory that no other user can modify. It takes no locks: entries are
published by an atomic rename, and carry a checksum.
"""

from __future__ import annotations

import contextlib
import functools
import grp
import hashlib
import logging
import os
import pwd
import stat
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

import platformdirs

from . import ToolchainError

log = logging.getLogger("uopc.cache")
DEFAULT_MEGABYTES = 1024
_SUFFIX = ".uopc"  # Nothing else in the directory is ever deleted.
_DIGEST_BYTES = 32
# A file with one byte for each block that the entries occupy. Listing the directory on every write is too slow.
_USAGE_FILE = "uopc-tally"
_BLOCK_BYTES = 4096
_TRIM_FRACTION = 0.75  # Trimming leaves this much of the limit, so that the next write need not trim again.


class Store(Protocol):
    """Transfers entries to another machine. It receives every entry that is used, and is queried on a cache miss."""

    def get_entry(self, key: str) -> bytes | None: ...

    def put_entry(self, key: str, content: bytes) -> None: ...


class Scope(NamedTuple):
    tag: str = ""  # A namespace for keys.
    is_enabled: bool = True  # Whether the cache directory is used.
    store: Store | None = None


scope = Scope()  # Set by the compiling thread, and shared by all threads.


@contextlib.contextmanager
def use_scope(new_scope: Scope) -> Iterator[None]:
    global scope
    previous_scope, scope = scope, new_scope
    try:
        yield
    finally:
        scope = previous_scope


def get_directory() -> Path:
    return Path(os.environ.get("UOPC_CACHE_DIR") or platformdirs.user_cache_dir("uopc")).expanduser()


def get_size_limit() -> int:
    setting = os.environ.get("UOPC_CACHE_MB") or str(DEFAULT_MEGABYTES)
    if not setting.isdecimal():
        raise ToolchainError(f"UOPC_CACHE_MB must be a whole number of megabytes, not {setting!r}")
    return int(setting) << 20


def compute_digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def get_or_build(key: str, build: Callable[[], bytes]) -> bytes:
    if (content := read_content(key)) is None:
        write_content(key, content := build())
    return content


def read_content(key: str) -> bytes | None:
    key, content, store = _apply_tag(key), None, scope.store
    if scope.is_enabled:
        with contextlib.suppress(RuntimeError):  # The user has no home directory. The next write warns.
            content = read_entry(get_directory() / (key + _SUFFIX), key)
    if store is not None:
        content = store.get_entry(key) if content is None else content
        if content is not None:
            store.put_entry(key, content)
    return content


def read_entry(path: Path, key: str) -> bytes | None:
    """Return the content of the entry at `path`, or None if it is missing, damaged or writable by another user."""
    try:
        with (resolve_trusted_directory(path.parent) / path.name).open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            checksum, content = file.read(_DIGEST_BYTES), file.read()
            with contextlib.suppress(OSError):
                os.utime(file.fileno())  # Recently used entries are the last to be trimmed.
    except OSError:
        return None
    return content if checksum == _compute_checksum(key, content) else None


def encode_entry(key: str, content: bytes) -> bytes:
    return _compute_checksum(key, content) + content


def write_content(key: str, content: bytes) -> None:
    key = _apply_tag(key)
    limit, entry = get_size_limit(), encode_entry(key, content)
    if scope.store is not None:
        scope.store.put_entry(key, content)
    if not scope.is_enabled or len(entry) > limit * _TRIM_FRACTION:
        return
    try:
        for missing in reversed([path for path in (get_directory(), *get_directory().parents) if not path.exists()]):
            missing.mkdir(mode=0o700, exist_ok=True)  # `parents=True` would leave their mode to the umask.
        root = resolve_trusted_directory(get_directory())
        descriptor, partial_path = tempfile.mkstemp(_SUFFIX, "partial-", root)
        try:
            with open(descriptor, "wb") as file:
                file.write(entry)
            os.replace(partial_path, root / (key + _SUFFIX))
        finally:
            Path(partial_path).unlink(missing_ok=True)
        has_usage_file = (root / _USAGE_FILE).exists()
        with _open_usage_file() as usage_file:
            usage_file.write(bytes(_count_blocks(len(entry))))
            if usage_file.tell() * _BLOCK_BYTES > limit or not has_usage_file:
                trim_entries(int(limit * _TRIM_FRACTION))
    except (OSError, RuntimeError) as error:
        _warn_once(getattr(error, "strerror", None) or str(error), os.environ.get("UOPC_CACHE_DIR"))


def list_entries() -> list[tuple[Path, os.stat_result]]:
    """Return the path and status of each entry, most recently used first."""
    statuses = []
    for path in get_directory().glob("*" + _SUFFIX):
        with contextlib.suppress(FileNotFoundError):  # Another process may be trimming.
            statuses.append((path, path.stat()))
    return sorted(statuses, key=lambda entry: -entry[1].st_mtime)


def trim_entries(limit: int) -> None:
    """Delete the least recently used entries, down to `limit` bytes."""
    if not get_directory().is_dir():
        return
    with _open_usage_file() as usage_file:
        usage_file.truncate(0)  # Before listing, so that a concurrent write is counted twice rather than missed.
        total_blocks = retained_blocks = 0
        for path, status in list_entries():
            total_blocks += _count_blocks(status.st_size)
            if total_blocks * _BLOCK_BYTES > limit:
                path.unlink(missing_ok=True)
            else:
                retained_blocks = total_blocks
        usage_file.write(bytes(retained_blocks))


def _apply_tag(key: str) -> str:
    return compute_digest(scope.tag, key) if scope.tag else key


def _open_usage_file() -> BinaryIO:
    return open(
        os.open(get_directory() / _USAGE_FILE, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600), "ab", 0
    )


def _count_blocks(size: int) -> int:
    return size // _BLOCK_BYTES + 1


def _compute_checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


@functools.cache
def _warn_once(reason: str, setting: str | None) -> None:
    location = setting or "the default directory"
    log.warning("uopc cannot keep its cache in %s (%s), so it compiles afresh. Set UOPC_CACHE_DIR.", location, reason)


def resolve_trusted_directory(directory: Path) -> Path:
    """Return `directory` resolved, or raise `PermissionError` if another user can modify or replace it.

    Write access to an ancestor allows replacing it, unless that ancestor is sticky, as /tmp is.
    """
    root = directory.resolve()
    for path in (root, *root.parents):
        status = path.stat()
        forbidden_mode = 0 if path != root and status.st_mode & stat.S_ISVTX else stat.S_IWGRP | stat.S_IWOTH
        if status.st_mode & forbidden_mode == stat.S_IWGRP and _is_private_group(status.st_gid, path):
            forbidden_mode = 0
        if not _is_private(status, forbidden_mode):
            raise PermissionError(f"another user can write to {path}")
    return root


def _is_private(status: os.stat_result, forbidden_mode: int = stat.S_IWGRP | stat.S_IWOTH) -> bool:
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & forbidden_mode


def _is_private_group(group_id: int, path: Path) -> bool:
    """Return whether only this user is in the group. Systems with per-user groups default to a umask of 002."""
    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(group_id)
    except KeyError:
        return False
    is_private = (group.gr_gid, group.gr_name) == (user.pw_gid, user.pw_name) and set(group.gr_mem) <= {user.pw_name}
    return is_private and "system.posix_acl_access" not in os.listxattr(
        path
    )  # With an ACL, the group's bits are a mask.
