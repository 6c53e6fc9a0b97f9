"""The timings behind `habitat-sdb bench`."""
