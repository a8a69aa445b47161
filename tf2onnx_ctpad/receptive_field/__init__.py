"""What each output element depends on along one axis, proved from the graph. Tiles and streams both rest on it."""
