"""Arrays, sequences and generators as sources, and combinations of sources."""
