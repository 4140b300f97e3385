"""The last stage of a plan: one decision for each job that needs one."""
