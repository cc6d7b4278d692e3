from hffsl.cli.app import main

main()
