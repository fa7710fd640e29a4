"""What every back end does to a tile: its mask, its scoring and that gradient, and its softmax."""
