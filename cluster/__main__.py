from baton.cluster.cli import main

main()
