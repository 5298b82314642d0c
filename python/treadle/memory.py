"""Device memory, for programs that have no array library on the GPU."""

import weakref
from typing import Any

from . import _compiled_module as core


class DeviceMemory:
    """Bytes on a handle's device, freed with this object. `execute` takes its `address`."""

    def __init__(self, handle: int, size: int) -> None:
        self.size = size
        self.address = core.allocate(handle, max(size, 1))
        self._handle = handle
        weakref.finalize(self, _free, core.get_device(handle), self.address).atexit = False

    def write(self, array: Any) -> None:
        """Copies a contiguous NumPy array to the start."""
        core.copy(self._handle, self.address, self._address_of(array), array.nbytes)

    def read(self, array: Any) -> None:
        """Waits for the handle's stream, and fills a contiguous NumPy array from the start."""
        if not array.flags.writeable:
            raise ValueError("the array is read-only")
        core.copy(self._handle, self._address_of(array), self.address, array.nbytes)

    def _address_of(self, array: Any) -> int:
        if not array.flags.c_contiguous or array.nbytes > self.size:
            raise ValueError(f"the array must be contiguous and have at most {self.size} bytes; it has {array.nbytes}")
        return int(array.ctypes.data)


def _free(device: str, address: int) -> None:
    handle = core.create_handle(device)  # The memory may outlive the handle that allocated it.
    core.free(handle, address)
    core.destroy_handle(handle)
