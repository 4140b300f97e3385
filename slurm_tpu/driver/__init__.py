"""The observe, plan, apply loop that resume, suspend and reconcile share."""
