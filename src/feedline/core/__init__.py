"""What every room shares: columns, errors, keyed random numbers and the two protocols."""
