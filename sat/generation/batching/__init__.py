"""Continuous batching: generation calls that began at different times share their forward passes.

Each call keeps its own decoder and strategy, and runs through the one decoding loop, which pauses after every step. The
batch only supplies the logits. So a call samples, stops and verifies its hooks exactly as it does under `generate`.
"""
