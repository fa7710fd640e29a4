"""Where trials run: worker processes, and timing on an attached device."""
