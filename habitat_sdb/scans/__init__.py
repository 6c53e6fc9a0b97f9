"""From a scanned mesh to a house: its floor, its graph and its episodes."""

UP_AXES = ("y", "z", "x", "-y", "-z", "-x")
