from raycd.cli import main

main()
