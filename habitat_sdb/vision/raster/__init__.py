"""The rasteriser has one source, which numba compiles for CPU threads and for CUDA."""
