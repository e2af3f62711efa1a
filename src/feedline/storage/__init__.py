"""Bytes: reading files at scattered places, checksums, and publishing a folder atomically."""
