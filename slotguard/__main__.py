from slotguard.cli import main

main(prog_name="slotguard")
