"""The parts that the learners' adapters share."""
