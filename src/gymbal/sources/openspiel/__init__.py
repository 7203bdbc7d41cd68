"""OpenSpiel's games, in turns or with simultaneous moves."""
