"""Transpose sinking: cancelling the layout changes between layers."""
