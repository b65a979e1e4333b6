"""The passes that decide how a GPU runs each loop nest."""
