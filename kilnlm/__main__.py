from kilnlm.cli import main

main()
