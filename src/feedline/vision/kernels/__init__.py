"""The compiled loops over pixels. Each takes flat (H, W, C) data for several images at once."""
