"""The entry points, and the checks on their arguments."""
