"""The backend protocol, the HTTP client, and a folder for each cloud API."""
