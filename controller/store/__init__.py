"""Keeps the controller's SQLite state file, and holds all SQL that is run on it.

`schema` defines the tables, and `migrations` upgrades older files. `connections` opens and checks a
file. `database` reads and writes the plain `records`, and `service_history` converts between those
and a policy. `queries`, `report_queries` and `csv_export` serve the page, `report` and `history`.
`energy_ledger` adds up each node's energy. `copies` copies a file, for `migrations` and `backup`.
"""
