"""libfaketime 0.9.10 fails Python's `sleep` with EINVAL when it spares the monotonic clock."""

import select
import time


def _sleep(seconds):
    select.select([], [], [], seconds)


time.sleep = _sleep
