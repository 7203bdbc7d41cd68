"""The way from a robot's sensors to its commands, without an Env."""
