"""Things to try joulepace on: a model service, load, the demo and the live testbed."""
