"""The image ops. Each only checks its arguments, and describes itself to a Program."""
