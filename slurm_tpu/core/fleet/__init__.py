"""Decisions that span slices: made first, once a pass, and the budgets that slices share."""
