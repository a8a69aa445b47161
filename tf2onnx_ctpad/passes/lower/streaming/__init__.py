"""`--stream`: turning an offline model into one that takes a fixed number of steps in each call."""
