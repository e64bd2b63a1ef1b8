"""`host` on Windows. posix.py says what each name is for, and this file only what differs."""

import ctypes
import gc
import mmap
import msvcrt
import os
import sys
import tempfile
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from ctypes import c_size_t, c_void_p
from pathlib import Path

assert sys.platform == "win32"  # So that a type checker on another system skips the rest.

OPEN_FLAGS = os.O_RDONLY | os.O_BINARY
PRIVATE_ACCESS = mmap.ACCESS_WRITE  # Nothing forks, and a copy would count twice against the page file.
CAN_LINK = False
INHERITS_PERMISSIONS = True

_ACCESS_DENIED, _SHARING_VIOLATION, _LOCK_VIOLATION = 5, 32, 33
_LOCK_WITHOUT_WAITING, _LOCK_EXCLUSIVE = 1, 2
_GENERIC_WRITE, _OPEN_ALWAYS = 0x40000000, 4
_DELETE_ON_CLOSE, _FOLLOW_NO_LINK = 0x04000000, 0x00200000
_ACCESS_LIST = 4
_THIS_PROCESS = _NO_HANDLE = c_void_p(-1)
_PATIENCE_SECONDS = 2
"""How long to wait for a file that is open. Virus scanners and indexers open each new file for a moment."""

_kernel32, _advapi32 = ctypes.WinDLL("kernel32", use_last_error=True), ctypes.WinDLL("advapi32")
_kernel32.CreateFileW.restype = c_void_p
_held_locks: set[tuple[int, int]] = set()
"""As a thread and a byte. A thread that asks for one again goes on."""


def map_pages(descriptor: int, offset: int, size: int) -> tuple[int, Callable[[], object]]:
    """The mapping keeps the file open, through a handle, of which there is no shortage."""
    mapping = mmap.mmap(descriptor, size, access=mmap.ACCESS_COPY, offset=offset)
    return ctypes.addressof(ctypes.c_char.from_buffer(mapping)), mapping.close


def prefetch_pages(address: int, size: int) -> None:
    _kernel32.PrefetchVirtualMemory(_THIS_PROCESS, c_size_t(1), (c_size_t * 2)(address, size), 0)


def release_pages(address: int, size: int) -> None:
    """Unlocking pages that are not locked takes them out of the working set."""
    _kernel32.VirtualUnlock(c_void_p(address), c_size_t(size))


drop_pages = release_pages


@contextmanager
def folder_lock(folder: Path, *, shared: bool = False) -> Iterator[None]:
    """A folder cannot be locked, so each has a byte of one empty file, which a user's programs share."""
    byte = zlib.crc32(os.fsencode(os.path.normcase(os.path.realpath(folder))))
    overlapped = (ctypes.c_uint64 * 4)(0, 0, byte, 0)
    flags = _LOCK_WITHOUT_WAITING | (0 if shared else _LOCK_EXCLUSIVE)  # Ctrl-C could not end its wait.
    holder = threading.get_ident(), byte
    if holder in _held_locks:
        yield
        return
    with ExitStack() as stack:
        stack.callback(_held_locks.discard, holder)
        _held_locks.add(holder)
        with suppress(OSError):
            file = stack.enter_context(Path(tempfile.gettempdir(), "torch_lm_utils.locks").open("ab"))
            handle = c_void_p(msvcrt.get_osfhandle(file.fileno()))
            while not _kernel32.LockFileEx(handle, flags, 0, 1, 0, overlapped):
                if ctypes.get_last_error() != _LOCK_VIOLATION:
                    raise ctypes.WinError(ctypes.get_last_error())
                time.sleep(0.01)
            stack.callback(_kernel32.UnlockFileEx, handle, 0, 1, 0, overlapped)
        yield


@contextmanager
def try_lock(path: Path) -> Iterator[bool | None]:
    """The lock is a file that is opened with no sharing. Nobody can delete that, so it deletes itself."""
    flags = _DELETE_ON_CLOSE | _FOLLOW_NO_LINK
    handle = _kernel32.CreateFileW(str(path), _GENERIC_WRITE, 0, None, _OPEN_ALWAYS, flags, None)
    if handle != _NO_HANDLE.value:
        try:
            yield True
        finally:
            _kernel32.CloseHandle(c_void_p(handle))
    elif ctypes.get_last_error() == _SHARING_VIOLATION:
        yield False
    else:
        raise ctypes.WinError(ctypes.get_last_error())


def flush(path: Path) -> None:
    with path.open("r+b") as file:  # Only a writer may flush.
        os.fsync(file.fileno())


def copy_permissions(replaced: Path, staged: Path) -> None:
    """Its access control list."""
    security, size = ctypes.create_string_buffer(1 << 17), ctypes.c_uint32()
    if _advapi32.GetFileSecurityW(str(replaced), _ACCESS_LIST, security, len(security), ctypes.byref(size)):
        _advapi32.SetFileSecurityW(str(staged), _ACCESS_LIST, security)


def check_replaceable(path: Path) -> None:
    """Windows will not replace or delete a file that is read-only, open or mapped."""
    if not path.is_file():
        return
    if not os.access(path, os.W_OK):
        raise PermissionError(f"{path} is read-only, so Windows will not replace it. Choose another place.")
    # This changes nothing, but fails if the file is open. A load could not open it meanwhile.
    with folder_lock(path.parent), suppress(FileNotFoundError):
        _rename(path, path)


def replace(source: Path, target: Path) -> None:
    check_replaceable(target)
    _rename(source, target)


def remove(path: Path) -> None:
    check_replaceable(path)
    path.unlink(missing_ok=True)


def _rename(source: Path, target: Path) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            source.replace(target)
            return
        except PermissionError as error:
            if time.monotonic() > deadline:
                if error.winerror == _SHARING_VIOLATION:
                    raise _in_use(source) from None
                # A file that is mapped but no longer open, as by torch.load, can be renamed and not replaced.
                if error.winerror == _ACCESS_DENIED and source != target and target.is_file():
                    raise _in_use(target) from None
                raise
        gc.collect()  # A model that is garbage may still map the file.
        time.sleep(0.1)


def _in_use(path: Path) -> PermissionError:
    return PermissionError(
        f"{path} is in use, and Windows will not replace or delete a file that is open or mapped. Let go of "
        "every model and tensor that was loaded from it, in this program and in others, or choose another "
        "place."
    )
