"""LeRobot's dataset format."""
