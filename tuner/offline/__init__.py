"""Times for a TPU that is not attached: from libtpu's schedule, or by arithmetic alone."""
