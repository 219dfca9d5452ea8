# The types with which chunk_sockets.py is compiled.

cimport joulepace.wire.clock as clock
from joulepace.wire.packets cimport Packets, Parcel

cdef _send(socket, bytes packet, Parcel parcel)
cdef tuple _receive(socket, Packets packets)
