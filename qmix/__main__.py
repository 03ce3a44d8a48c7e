from qmix.cli.main import run

run()
