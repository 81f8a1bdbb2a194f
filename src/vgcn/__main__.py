from vgcn.cli import main

main()
