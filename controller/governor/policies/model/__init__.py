"""The `model` policy. docs/policies.md explains it."""
