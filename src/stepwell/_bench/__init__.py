"""Measures steps per second, for `stepwell bench` and the benchmarks."""
