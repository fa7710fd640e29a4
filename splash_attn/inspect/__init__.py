"""A program's attention calls as data: `explain`, recordings, and the tuned files that match calls."""
