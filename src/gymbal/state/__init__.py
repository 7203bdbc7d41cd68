"""The state of any object as plain data, and its file."""
