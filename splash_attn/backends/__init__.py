"""The implementations of the two passes. They never import each other."""
