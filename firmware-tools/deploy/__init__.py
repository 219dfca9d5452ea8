"""Installs, upgrades and removes the agent on many hosts over SSH, for `joulepace deploy`.

For each host, `rollout` gathers the `facts`, has `plan` work out the actions that the host still
lacks, and sends them through `ssh` to `remote`, which runs on the host.
"""
