"""The one training loop, in one process or under DeepSpeed, with what it writes."""
