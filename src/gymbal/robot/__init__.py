"""`Controller` and its parts, which turn a robot's sensors into its commands without an Env."""
