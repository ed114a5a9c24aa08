from offbeat.cli.main import main

main()
