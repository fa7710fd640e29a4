"""From one attention call to one back end's kernels on each device."""
