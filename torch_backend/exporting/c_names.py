"""Derives the identifiers of an export's C interface from its `name`, and avoids those of the C library."""

from __future__ import annotations

import re
from importlib import resources

from uopc.codegen.toolchain import cache, cc

MAX_NAME_LENGTH = 249  # The file name libNAME.so must fit in 255 bytes.
_HEADER = (resources.files(__package__) / "files/model.h").read_text()
FUNCTION_SUFFIXES = tuple(dict.fromkeys(re.findall(r"\bmodel(_\w+)\(", _HEADER)))
# ISO C and POSIX headers that an application may include beside the export's header.
_SYSTEM_HEADERS = (
    "aio arpa/inet assert complex ctype dirent dlfcn errno fcntl fenv float fnmatch ftw glob grp iconv inttypes "
    "langinfo limits locale malloc math mqueue net/if netdb netinet/in nl_types poll pthread pwd regex sched search "
    "semaphore setjmp signal spawn stdarg stdatomic stddef stdint stdio stdlib string sys/ipc sys/mman sys/msg "
    "sys/resource sys/select sys/sem sys/shm sys/socket sys/stat sys/time sys/types sys/uio sys/wait syslog termios "
    "threads time ucontext unistd wchar wctype wordexp"
)


def check_name(name: str, architecture: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise ValueError(f"name must be a C identifier that starts with an ASCII letter, got {name!r}")
    if len(name) > MAX_NAME_LENGTH:
        raise ValueError(f"name must have at most {MAX_NAME_LENGTH} characters, got {len(name)}")
    reserved = _get_system_identifiers(architecture)
    for suffix in FUNCTION_SUFFIXES:
        if name + suffix in reserved:
            raise ValueError(f"name={name!r} would define {name}{suffix}, which the C library declares: choose another")


def apply_name(source: str, name: str, architecture: str) -> str:
    """Replace the prefix `model` in `source` with `name`.

    A type or constant that the C library already declares gets an infix: `time_model_t` for `time_t`.
    """
    reserved = _get_system_identifiers(architecture)

    def rename_identifier(match: re.Match[str]) -> str:
        prefix, suffix = match.groups()
        new_prefix = name.upper() if prefix.isupper() else name
        return f"{new_prefix}_{prefix}{suffix}" if new_prefix + suffix in reserved else new_prefix + suffix

    return re.sub(r"(?:\b|(?<=\blib))(model|MODEL)(_\w+|\.h\b|\.so\b)", rename_identifier, source)


def _get_system_identifiers(architecture: str) -> set[str]:
    includes = (f"#if __has_include(<{name}.h>)\n#include <{name}.h>\n#endif\n" for name in _SYSTEM_HEADERS.split())
    command = cc.get_hosted_command(architecture)
    source = "#define _GNU_SOURCE\n" + "".join(includes)

    def list_identifiers() -> bytes:
        text = cc.run_tool([*command, "-E", "-P", "-dD"], {"headers.c": source.encode()})
        return b" ".join(sorted(set(re.findall(rb"\b[A-Za-z]\w*_\w+", text))))

    key = cache.compute_digest("system identifiers", cc.find_compiler().identity, command, source)
    return set(cache.get_or_build(key, list_identifiers).decode().split())
