"""Decoding only the part of a JPEG that a crop needs. `docs/architecture.md` explains the technique."""
