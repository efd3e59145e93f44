"""The command-line interface. Each command parses flags, calls the library, and prints messages."""
