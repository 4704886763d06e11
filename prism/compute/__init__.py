"""Where a pass over text runs: the device, the precision and the ranks."""
