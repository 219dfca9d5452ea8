"""The central process, and the learning and scheduling logic of both jobs."""
