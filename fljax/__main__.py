from fljax.cli import main

main()
