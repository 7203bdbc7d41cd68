from gymbal.cli import main

main()
