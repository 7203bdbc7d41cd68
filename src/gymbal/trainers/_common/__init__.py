"""What the learners' adapters share."""
