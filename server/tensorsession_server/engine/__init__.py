"""Graph checks, plans and their execution."""
