"""Whole programs. It is a package so that the tests import it, and not one that a dependency installs."""
