"""Whether sat works on this GPU, and how fast beside transformers. Run `python3 -m benchmarks.check_gpu`."""
