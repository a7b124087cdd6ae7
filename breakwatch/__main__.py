from breakwatch.cli.main import main

main()
