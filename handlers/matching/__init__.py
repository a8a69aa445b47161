"""What every idiom needs: symbolic sizes, the guard for the user's own ops, and a log of near misses."""
