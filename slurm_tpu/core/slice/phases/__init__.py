"""What a slice needs next, one module for each phase of its life."""
