"""What turns a loss into new weights: plain torch, or DeepSpeed."""
