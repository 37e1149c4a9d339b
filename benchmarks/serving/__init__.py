"""`python -m benchmarks.serving`: the speed of `sat serve` beside other servers, a soak test, and LAMBADA."""
