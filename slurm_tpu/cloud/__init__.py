"""The backend protocol, and a folder for each API behind it."""
