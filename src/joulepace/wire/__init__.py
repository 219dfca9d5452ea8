"""What crosses a process boundary: messages, sockets, keys, and checked reading of files."""
