"""The contract. Read `spec`, `step`, `env`, `wrapper` and `autoreset`: the other files enforce it."""
