"""Connections to the server, sessions and statement execution."""
