"""The Hugging Face formats that are too long for a family's own file, or that several share."""
