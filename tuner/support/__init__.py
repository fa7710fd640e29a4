"""What every layer uses: errors, units, files and the chips."""
