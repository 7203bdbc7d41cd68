"""The scores of a policy over whole episodes, and their confidence intervals."""
