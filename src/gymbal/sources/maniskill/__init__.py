"""ManiSkill's tasks, on a CPU or a GPU."""
