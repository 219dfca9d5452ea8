"""The table of back ends."""

import pkgutil

from joulepace.pool.backends.base import Backend, BackendOptions

# Each is imported when it is first used, so that a local pool loads no network code.
BACKENDS = {
    "processes": "joulepace.pool.backends.processes:ProcessBackend",
    "cluster": "joulepace.pool.backends.cluster:ClusterBackend",
    "mpi": "joulepace.pool.backends.mpi:MpiBackend",
}


def open_backend(name: str, options: BackendOptions) -> Backend:
    """Open the back end that the table has under this name."""
    backend_class: type[Backend] = pkgutil.resolve_name(BACKENDS[name])
    return backend_class.open(options)
