"""What the bank costs in time and memory."""
