"""The back ends: each finds workers, carries messages to them, and notices when they go."""
