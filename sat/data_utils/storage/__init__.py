"""Token ids on disk: memory-mapped arrays, the data cache, and the documents that are stored in it."""
