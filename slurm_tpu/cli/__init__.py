"""Entry points and admin commands: parse, wire up, print."""
