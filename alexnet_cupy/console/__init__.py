"""Progress and notes for people, from the command line and from Python."""
