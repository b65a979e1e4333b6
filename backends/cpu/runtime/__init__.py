"""Loading a compiled CPU program, and running the library routines that it calls."""
