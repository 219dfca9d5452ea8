# The types with which constants.py is compiled.

from joulepace.controller.loops.module_state cimport ModuleState
from joulepace.wire.plain cimport Packer

cdef class Constants:
    cdef readonly dict parcels, watches
    cdef readonly ModuleState modules
    cdef readonly Packer packer
    cdef readonly object with_code, released
    cdef object _keys_by_id, _pinned
