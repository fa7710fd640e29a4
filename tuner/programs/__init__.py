"""What gets compiled, and what is read from the compiled program."""
