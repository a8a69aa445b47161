"""Running two models on the same inputs, judging how they differ, and finding where that starts."""
