"""What compiled programs run on: threads, memory, and the way in from Python."""
