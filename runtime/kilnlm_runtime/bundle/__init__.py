"""What a bundle holds, and how its modules are called."""
