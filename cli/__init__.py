"""The command line: each command parses its flags, calls a function and prints."""
