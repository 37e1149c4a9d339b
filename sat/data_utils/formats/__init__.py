"""One module for each file format. They know bytes and lines, and nothing of tokenizers or tasks."""
