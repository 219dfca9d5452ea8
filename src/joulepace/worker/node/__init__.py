"""What the relay is made of: batches of messages, and the second level of scheduling."""
