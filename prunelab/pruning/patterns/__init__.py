"""What is removed together, and how the lowest scores are picked."""
