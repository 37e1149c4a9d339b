"""Each format of data file, and the way from a path to its documents or rows."""
