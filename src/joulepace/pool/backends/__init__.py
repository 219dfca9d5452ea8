"""The transports: each finds workers, carries messages to them, and notices when they go."""
