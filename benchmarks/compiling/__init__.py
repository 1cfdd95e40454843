"""The parts of `benchmarks.ck_compile` that also run inside a checkout of an earlier commit."""
