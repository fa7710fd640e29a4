"""One chip's attention call as data: what identifies it, what its mask holds, and its form as JSON."""
