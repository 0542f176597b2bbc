from upside.cli.main import main

main()
