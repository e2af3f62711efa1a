"""Video files. Each is demuxed once, into a table of its packets; clips are then decoded straight from those."""
