from qmix.cli.main import main

main()
