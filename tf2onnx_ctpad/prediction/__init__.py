"""`predict`: running a model on data of any size, in tiles."""
