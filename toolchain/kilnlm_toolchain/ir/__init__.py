"""What a backend compiles: steps, their weights, and schedules."""
