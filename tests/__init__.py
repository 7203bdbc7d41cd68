"""A package, or one named `tests` that a dependency installs would be imported in its place."""
