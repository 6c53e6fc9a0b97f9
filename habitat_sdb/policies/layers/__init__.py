"""Network parts that several policies share, and the kernels that speed them up on a CPU."""
