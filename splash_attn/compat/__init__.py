"""Other libraries' interfaces, as thin translations."""
