"""The testbed runs a real controller and real agents on mock boards, all on loopback.

`run` replays a load through a real HAProxy, for `joulepace testbed`. `demo` needs no HAProxy: it
simulates the site, for `joulepace demo`. Both build on `mock_fleet`.
"""
