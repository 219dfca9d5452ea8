"""A live controller, agents and HAProxy on loopback, with mock boards."""
