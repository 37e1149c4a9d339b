"""Reads, reshards and writes checkpoint files. Nothing here needs a model or a process group.

The public way in is `from_pretrained`, `save_pretrained` and `sat.model.convert_checkpoint`.
"""
