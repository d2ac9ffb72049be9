from samplecx.cli.app import main

main()
