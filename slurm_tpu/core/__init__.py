"""Decisions, as pure functions of frozen values. No I/O, no clock, no Google import."""
