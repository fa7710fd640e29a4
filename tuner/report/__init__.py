"""Results for people: text for a terminal, and an HTML page."""
