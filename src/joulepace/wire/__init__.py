"""The control protocol between agents, clients and the controller: messages, sockets and keys."""
