"""What happens to a pair between the product of its query and key, and its weight."""
