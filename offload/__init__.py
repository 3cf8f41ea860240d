"""Move storages out of a compute device's memory and back, in the background."""

from offload.device import Device, Event, Stream
from offload.devices import device_for
from offload.errors import OffloadError
from offload.store import Store
from offload.transfer import Parcel, Transfer

__all__ = ["Device", "Event", "OffloadError", "Parcel", "Store", "Stream", "Transfer", "device_for"]
