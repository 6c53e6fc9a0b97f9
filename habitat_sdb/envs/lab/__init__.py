"""The world inside habitat-lab: dataset, simulator, task, sensors and measures."""
