from fsray.cli.app import main

main()
