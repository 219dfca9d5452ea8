from joulepace.pool.threads._team cimport BodyCall


cdef BodyCall interpreted_call(body, Py_ssize_t slots)
# This returns None unless the body is compiled in a way that threads can enter without the GIL.
cdef BodyCall native_call(body, Py_ssize_t slots)
