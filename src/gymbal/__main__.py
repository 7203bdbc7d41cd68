"""`python -m gymbal`."""

from gymbal.cli import main

main()
