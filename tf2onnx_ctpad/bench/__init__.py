"""`bench`: timing one model under each strategy."""
