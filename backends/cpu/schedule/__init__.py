"""The passes that decide how the CPU runs each loop nest."""
