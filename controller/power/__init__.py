"""Switches nodes off and on, and reads their wall meters.

`switches.PowerSwitches` is its one entry, and `settings` has the `[[node]]` table. `sequencer`
decides for one node, without I/O, and `node_switch` carries that out.
"""
