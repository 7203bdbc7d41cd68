"""The contract. Read `records`, `env` and `autoreset` first: the other files enforce what they say."""
