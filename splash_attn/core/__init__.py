"""The contract between the layers: what a back end receives, and what it must provide."""
