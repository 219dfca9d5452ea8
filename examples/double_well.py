"""A quantum wave packet in a potential of your own, with its trajectories saved.

python double_well.py      # run it again, and it resumes from its checkpoint
"""

import joulepace

CASE = {
    "mass": 2000.0,
    "dt": 0.15,
    "steps": 1000,
    "particles": 1001,
    "initial": {"kind": "gaussian", "x0": -2.5, "momentum": 0.0, "sigma": 0.25},
}


def double_well(x):
    """Return the potential in hartrees. Its wells are at -2 and 2 bohr."""
    return 0.0005 * (x**2 - 4) ** 2


with joulepace.Pool() as pool:
    result = joulepace.qtm.run(
        CASE, pool=pool, potential=double_well, trajectory_every=100, checkpoint="well-state.npz"
    )
result.save("well.npz")
print(f"at t = {result.time:g}: mean x {result.mean_x:.5f}, width {result.width:.5f}")
print("the central trajectory:", result.trajectories[:, 500].round(3))
