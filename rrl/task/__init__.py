"""What the user declares about a task: its formulas, and the roles of its signals."""
