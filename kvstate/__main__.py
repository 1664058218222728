from kvstate.cli.main import main

main()
