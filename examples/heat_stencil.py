"""Lets heat spread over a plate, in arrays that the workers update in place."""

import numpy as np

import joulepace


def diffuse(start, stop, new, old, *, rate):
    """Write rows start + 1 to stop of `new`. The edges keep their temperature."""
    rows = slice(start + 1, stop + 1)
    around = (
        old[start:stop, 1:-1] + old[start + 2 : stop + 2, 1:-1] + old[rows, :-2] + old[rows, 2:]
    )
    new[rows, 1:-1] = (1 - 4 * rate) * old[rows, 1:-1] + rate * around


plate = np.zeros((500, 500))
plate[0] = 100
with joulepace.Pool() as pool:
    old, new = pool.shared(plate), pool.shared(plate)
    step = pool.loop(diffuse)
    for _ in range(400):
        step(len(plate) - 2, new, old, rate=0.25)
        old, new = new, old
print(f"Ten rows from the hot edge, the plate has {old[10, 250]:.2f} degrees.")
