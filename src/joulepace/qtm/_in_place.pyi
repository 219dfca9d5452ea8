from typing import Any

# This has a capsule for each of the C functions, by its name.
__pyx_capi__: dict[str, Any]
