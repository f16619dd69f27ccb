from qpcells.cli import main

main()
