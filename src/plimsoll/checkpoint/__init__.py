"""What a checkpoint holds, and how its tensors reach the disk and come back."""
