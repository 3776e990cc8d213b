"""`python -m roleq_cli`, the same as `roleq`."""

from roleq_cli.commands.app import main

main()
