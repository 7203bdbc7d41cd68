"""The transforms that come with gymbal."""
