# The first fields of a NumPy array in memory, which are the same in NumPy 1 and 2. Stating them
# here lets us build without NumPy's headers, and reading them takes a tenth of the time of reading
# an array's attributes. `_results.pyx` checks them when it is imported.

from cpython.object cimport PyObject

cdef extern from *:
    """
    typedef struct {
        PyObject_HEAD
        char *data;
        int ndim;
        Py_ssize_t *shape, *strides;
        PyObject *base, *dtype;
        int flags;
    } ArrayFields;
    enum { C_ORDER = 0x1, FORTRAN_ORDER = 0x2, OWNS_DATA = 0x4, WRITEABLE = 0x400 };
    """
    ctypedef struct ArrayFields:
        char* data
        int ndim
        Py_ssize_t* shape
        Py_ssize_t* strides
        PyObject* base
        PyObject* dtype
        int flags

    enum:
        C_ORDER, FORTRAN_ORDER, OWNS_DATA, WRITEABLE


cdef inline ArrayFields* fields(object array) noexcept:
    """Return the fields of an object that is known to be an array."""
    return <ArrayFields*><PyObject*>array


cdef inline Py_ssize_t item_count(ArrayFields* array) noexcept:
    cdef Py_ssize_t count = 1
    cdef int axis
    for axis in range(array.ndim):
        count *= array.shape[axis]
    return count
