"""A model to and from files: its settings, its mixins' recipes and its weights."""
