"""What the kernels of every NVIDIA architecture share. Each architecture has a folder of its own."""
