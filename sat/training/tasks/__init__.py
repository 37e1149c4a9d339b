"""What is trained: the data, the loss and the metrics."""
