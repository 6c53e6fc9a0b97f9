"""From a scanned mesh to a house: its floor, its graph and its episodes."""

# About the mean length of Matterport3D's edges.
SPACING_M = 2.2
UP_AXES = ("y", "z", "x", "-y", "-z", "-x")
