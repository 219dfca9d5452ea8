"""The latency sources: each samples a service's load and latency from a proxy or a monitor."""
