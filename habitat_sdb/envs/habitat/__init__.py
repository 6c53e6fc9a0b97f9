"""The world inside habitat-lab: dataset, simulator, task, sensors and measures."""

# First, so that Habitat's import has registered this package's modules before any of them is half loaded.
import habitat  # noqa: F401
