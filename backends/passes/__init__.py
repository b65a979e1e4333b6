"""The passes on the loop IR that every target uses."""
