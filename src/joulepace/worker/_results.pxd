cpdef object read_only(object value)
cpdef tuple all_read_only(args)
cpdef object call_body(body, start, stop, tuple args, bint may_share=*)
cpdef object join_rows(list parts)
