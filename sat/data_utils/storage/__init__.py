"""Bytes on disk: reading files in parts, mapping them, and the cache."""
