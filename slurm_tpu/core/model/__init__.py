"""The frozen values that the planner reads and writes."""
