"""What runs at each call of a compiled graph. `wrapper` is the way in."""
