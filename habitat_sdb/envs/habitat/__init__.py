"""Our task inside habitat-lab: its dataset, simulator, sensors and measures."""

# Habitat's import registers this package's modules, so it must finish before any of them is half loaded.
import habitat  # noqa: F401
