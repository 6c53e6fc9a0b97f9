"""Houses as graphs, the benchmarks' episodes, and generated houses."""
