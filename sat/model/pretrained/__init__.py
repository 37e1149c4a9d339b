"""Loads and saves models: their settings, their mixins and their weights. `sat.checkpoint` has the file formats.

Whole models:
- `loading` is `from_pretrained`, `saving` is `save_pretrained`, and `convert` rewrites a checkpoint without loading it.
- `reader` opens a folder of any format, `recipes` rebuilds its model and mixins, and `weights` fills them in.
- `restoring` runs those steps for `loading`, and puts back what was frozen or changed by hand.
- `hf_export` converts a model for transformers, and `companion_files` carries the tokenizer and the like along.

One mixin alone, such as a LoRA:
- `adapters` is `save_mixin` and `load_mixin`. `peft_export`, `peft_import` and `peft_format` handle PEFT's files.
- `lineage` remembers the checkpoints that could be its base, and `base_diff` finds what differs from one.
- `base_weights` compares the base's tensors, and replaces them when an adapter brings its own.
"""
