cpdef object read_only(object value)
cpdef tuple all_read_only(args)
cpdef object call_body(body, start, stop, tuple args, bint may_share=*)
cdef object checked_result(result, start, stop, bint is_fresh, bint may_share)
cpdef object join_rows(list parts)
cdef tuple freeze_unpacked(list values)
cpdef object with_columns(like, list columns)
cpdef bint have_same_bytes(rows, whole, Py_ssize_t offset) except -1
