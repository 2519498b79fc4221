"""The system calls that a program may make, as filters for Linux's seccomp.

They bound what namespaces and rlimits leave open: processes (RLIMIT_NPROC does not bind root), and memory that
the kernel holds on a program's behalf (pipes, sockets, memfds, System V segments).
"""

import contextlib
import ctypes
import errno
import fcntl
import functools
import os
import struct

MACHINES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}  # with their AUDIT_ARCH

# Each call's number on each of the machines.
# fmt: off
_ALLOWED = {
    "read": (0, 63), "write": (1, 64), "readv": (19, 65), "writev": (20, 66), "pread64": (17, 67),
    "pwrite64": (18, 68), "lseek": (8, 62), "close": (3, 57), "dup": (32, 23), "dup2": (33, None), "dup3": (292, 24),
    "open": (2, None), "openat": (257, 56), "stat": (4, None), "lstat": (6, None), "fstat": (5, 80),
    "newfstatat": (262, 79), "statx": (332, 291), "access": (21, None), "faccessat": (269, 48),
    "readlink": (89, None), "readlinkat": (267, 78), "getdents64": (217, 61), "getcwd": (79, 17),
    "unlink": (87, None), "unlinkat": (263, 35), "ftruncate": (77, 46), "fsync": (74, 82),
    "select": (23, None), "pselect6": (270, 72), "poll": (7, None), "ppoll": (271, 73),

    "mmap": (9, 222), "munmap": (11, 215), "mremap": (25, 216), "mprotect": (10, 226), "madvise": (28, 233),
    "brk": (12, 214),

    "futex": (202, 98), "set_robust_list": (273, 99), "rseq": (334, 293), "sched_yield": (24, 124),
    "sched_getaffinity": (204, 123), "rt_sigaction": (13, 134), "rt_sigprocmask": (14, 135),
    "rt_sigreturn": (15, 139), "sigaltstack": (131, 132), "restart_syscall": (219, 128),
    "exit": (60, 93), "exit_group": (231, 94),

    "alarm": (37, None), "setitimer": (38, 103), "clock_gettime": (228, 113), "clock_getres": (229, 114),
    "gettimeofday": (96, 169), "times": (100, 153), "getrusage": (98, 165), "nanosleep": (35, 101),
    "clock_nanosleep": (230, 115),

    "getpid": (39, 172), "gettid": (186, 178), "getuid": (102, 174), "geteuid": (107, 175), "getgid": (104, 176),
    "getegid": (108, 177), "uname": (63, 160), "sysinfo": (99, 179), "getrandom": (318, 278),
}
# fmt: on
_CLONE = (56, 220)
_PRLIMIT = (302, 261)
_FCNTL = (72, 25)
_IOCTL = (16, 29)
_SECCOMP = (317, 277)
_CLONE_THREAD = 0x10000

# The instructions of classic BPF.
_LOAD = 0x20
_EQUALS = 0x15
_HAS_BIT = 0x45
_RETURN = 0x06

# Offsets in struct seccomp_data.
_NUMBER = 0
_ARCH = 4
_ARGUMENTS = 16

# What a filter can decide.
_ALLOW = 0x7FFF0000
_ASK = 0x7FC00000
_REFUSE = 0x50000 | errno.ENOSYS  # on ENOSYS, libc tries an older call

# For answering an _ASK.
_RECEIVE = 0xC0502100  # SECCOMP_IOCTL_NOTIF_RECV
_SEND = 0xC0182101  # SECCOMP_IOCTL_NOTIF_SEND
_CONTINUE = 1  # SECCOMP_USER_NOTIF_FLAG_CONTINUE

_libc = ctypes.CDLL(None, use_errno=True)


def watch_threads() -> int:
    """Makes new threads, here or in a child, wait for `admit_thread`. The result is readable while one waits."""
    return _install(_when(_CLONE, 0, _HAS_BIT, _CLONE_THREAD, _ASK) + _step(_RETURN, _ALLOW), flags=8)  # NEW_LISTENER


def admit_thread(watch: int) -> None:
    request = bytearray(80)
    with contextlib.suppress(FileNotFoundError, InterruptedError):  # the caller has died, or will ask again
        fcntl.ioctl(watch, _RECEIVE, request)
        fcntl.ioctl(watch, _SEND, struct.pack("8sqiI", request[:8], 0, 0, _CONTINUE))


def restrict() -> None:
    """Refuses this process every call that is not listed, for good."""
    _install(allow_list(), flags=0)


@functools.cache
def allow_list() -> bytes:
    steps = _step(_LOAD, _ARCH) + _step(_EQUALS, MACHINES[os.uname().machine], 1, 0) + _step(_RETURN, _REFUSE)
    steps += _step(_LOAD, _NUMBER)
    for number in map(_here, _ALLOWED.values()):
        if number is not None:
            steps += _step(_EQUALS, number, 0, 1) + _step(_RETURN, _ALLOW)
    steps += _when(_CLONE, 0, _HAS_BIT, _CLONE_THREAD, _ALLOW)
    steps += _when(_PRLIMIT, 0, _EQUALS, 0, _ALLOW)  # its own limits, not the supervisor's
    steps += _when(_IOCTL, 1, _EQUALS, 0x5451, _ALLOW)  # FIOCLEX
    for command in (fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC, fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL):
        steps += _when(_FCNTL, 1, _EQUALS, command, _ALLOW)
    return steps + _step(_RETURN, _REFUSE)


def _here(numbers: tuple[int, int | None]) -> int | None:
    return numbers[list(MACHINES).index(os.uname().machine)]


def _step(code: int, value: int | None, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)


def _when(call: tuple[int, int], argument: int, test: int, value: int, action: int) -> bytes:
    """Takes `action` on `call` if the low 32 bits of an argument pass the test."""
    is_call = _step(_LOAD, _NUMBER) + _step(_EQUALS, _here(call), 0, 3)
    return is_call + _step(_LOAD, _ARGUMENTS + 8 * argument) + _step(test, value, 0, 1) + _step(_RETURN, action)


def _install(steps: bytes, flags: int) -> int:
    buffer = ctypes.create_string_buffer(steps)
    program = struct.pack("HP", len(steps) // 8, ctypes.addressof(buffer))
    if (result := _libc.syscall(_here(_SECCOMP), 1, flags, program)) < 0:  # SET_MODE_FILTER
        raise OSError(ctypes.get_errno(), "seccomp refused the filter; Linux 5.5 or later is needed")
    return result
