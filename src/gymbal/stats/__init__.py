"""Statistics: their moments, their files and their faults."""
