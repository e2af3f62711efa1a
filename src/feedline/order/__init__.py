"""Which record goes where: pure integer functions, with no I/O."""
