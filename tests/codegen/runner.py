"""Runs compiled kernels without torch: on the host between guard pages, or for Arm under qemu."""

import ctypes
import itertools
import mmap
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from uopc.codegen import ir
from uopc.codegen.toolchain import cc

_mprotect = ctypes.CDLL(None).mprotect


def copy_to_guarded_memory(array, at_end=True):
    """Return a copy of `array` that ends at an inaccessible page, or starts at one if `at_end` is false."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for start in (0, size + mmap.PAGESIZE):
        assert _mprotect(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    padding = size - array.nbytes if at_end else 0
    copy = np.ndarray(array.shape, array.dtype, memory, mmap.PAGESIZE + padding)
    copy[:] = array
    return copy


def _evaluate_size(size, sizes):
    return eval(ir.format_index(size), dict(sizes))


def _allocate_poisoned(length):
    return np.full(length, 255, np.uint8)


def _allocate_temporaries(program, sizes):
    return {
        a.arg: _allocate_poisoned(_evaluate_size(n, sizes) * a.dtype.itemsize) for a, n in program.temporaries.items()
    }


def run_program(program, library, buffers, sizes, at_end=True):
    """Run `program` on the flat NumPy `buffers`, one task at a time in reverse order. Return the error flags."""
    arrays = {
        name: copy_to_guarded_memory(array, at_end)
        for name, array in (_allocate_temporaries(program, sizes) | buffers).items()
    }
    values = [sizes[p.arg.name] if p.op is ir.Op.SIZE else arrays[p.arg].ctypes.data for p in program.parameters]
    arguments, error_flags = (ctypes.c_int64 * len(values))(*values), 0
    for launch in program.launches:
        scratch = copy_to_guarded_memory(_allocate_poisoned(_evaluate_size(launch.scratch, sizes)), at_end)
        previous = -1
        if launch.fallback_distance and error_flags < ir.ErrorCode.NOT_FINITE:
            continue
        for task in reversed(range(_evaluate_size(launch.tasks, sizes))):
            bounds, previous = map(ctypes.c_int64, (task, task + 1, previous)), task
            error_flags |= library[launch.symbol](arguments, *bounds, ctypes.c_void_p(scratch.ctypes.data))
    error_flags &= ~ir.ErrorCode.NOT_FINITE
    for name, array in buffers.items():
        if array.flags.writeable:
            array[:] = arrays[name]
    return error_flags


_ARM_DRIVER = """
static long invoke_syscall(long number, long a, char *b, long c) {
  register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = (long)b, x2 __asm__("x2") = c;
  __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2) : "memory");
  return x0;
}
void *memset(void *to, int byte, unsigned long n) { while (n--) ((volatile char *)to)[n] = byte; return to; }
void *memcpy(void *to, const void *from, unsigned long n) {
  while (n--) ((volatile char *)to)[n] = ((const char *)from)[n];
  return to;
}
static char memory[BYTES] __attribute__((aligned(64)));
enum { READ = 63, WRITE = 64, EXIT = 93 };
void _start(void) {
  for (long done = 0; done < BYTES;) done += invoke_syscall(READ, 0, memory + done, BYTES - done);
  CALLS
  for (long done = 0; done < BYTES;) done += invoke_syscall(WRITE, 1, memory + done, BYTES - done);
  invoke_syscall(EXIT, 0, 0, 0);
}
"""


def run_on_arm(target, runs):
    """Run each `(program, buffers, sizes)` of `runs` in one static Arm executable. Return the error flags of each."""
    image, calls, offsets, error_arrays = bytearray(), [], [], []

    def append_array(array):
        image.extend(bytes(-len(image) % 64))
        offsets.append((array, len(image)))
        image.extend(array.tobytes())
        return f"(memory + {offsets[-1][1]})"

    for program, buffers, sizes in runs:
        values = {
            name: append_array(array) for name, array in (_allocate_temporaries(program, sizes) | buffers).items()
        } | sizes
        names = (p.arg.name if p.op is ir.Op.SIZE else p.arg for p in program.parameters)
        arguments = "".join(f"(long){values[name]}, " for name in names)
        error_arrays.append(np.zeros(1, np.int32))
        error_flags = append_array(error_arrays[-1])
        for launch in program.launches:
            scratch = append_array(_allocate_poisoned(_evaluate_size(launch.scratch, sizes)))
            tasks = _evaluate_size(launch.tasks, sizes)
            calls.append(f"int {launch.symbol}(long *, long, long, long, char *);")
            call = f"{launch.symbol}((long[]){{{arguments}0}}, 0, {tasks}, -1, {scratch})"
            calls.append(f"if ({tasks}) *(int *){error_flags} |= {call};")
    driver = _ARM_DRIVER.replace("BYTES", str(len(image))).replace("CALLS", "\n".join(calls))
    objects = itertools.chain([cc.compile_c(driver, "aarch64")], (target.compile(run[0]) for run in runs))
    executable = cc.run_tool([cc.find_bundled_zig(), "ld.lld", "-static"], {f"{n}.o": o for n, o in enumerate(objects)})
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "kernels")
        path.write_bytes(executable)
        path.chmod(0o700)
        output = subprocess.run(["qemu-aarch64", path], input=image, stdout=subprocess.PIPE, check=True).stdout
    for array, start in offsets:
        array[:] = np.frombuffer(output, array.dtype, array.size, start)
    return [int(error_flags[0]) for error_flags in error_arrays]
