"""The compute rasteriser: one source, compiled for CPU threads and for CUDA."""
