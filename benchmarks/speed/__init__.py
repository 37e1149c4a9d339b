"""Speed and memory beside the peers and the machine's limits. Run `python -m benchmarks.speed`."""
