"""These are the tables of the first release, from which every upgrade starts. Never edit them."""

FIRST_TABLES = """
CREATE TABLE q_rows (
    owner TEXT NOT NULL,
    setting TEXT NOT NULL,
    state INTEGER NOT NULL,
    q TEXT NOT NULL,
    epsilon REAL NOT NULL,
    visits INTEGER NOT NULL,
    origin TEXT NOT NULL,
    probes TEXT NOT NULL,
    PRIMARY KEY (owner, setting, state)
);
CREATE TABLE models (
    owner TEXT NOT NULL,
    setting TEXT NOT NULL,
    memory TEXT NOT NULL,
    PRIMARY KEY (owner, setting)
);
CREATE TABLE parked (
    service TEXT NOT NULL,
    node TEXT NOT NULL,
    phase TEXT NOT NULL,
    server TEXT NOT NULL,
    PRIMARY KEY (service, node)
);
CREATE TABLE intervals (
    id INTEGER PRIMARY KEY,
    service TEXT NOT NULL,
    policy TEXT NOT NULL,
    ended_unix_s REAL NOT NULL,
    duration_s REAL NOT NULL,
    verdict TEXT NOT NULL,
    load REAL NOT NULL,
    requests INTEGER NOT NULL,
    failed INTEGER NOT NULL,
    latency_ms REAL,
    target_ms REAL NOT NULL,
    asked_khz INTEGER,
    ran_khz INTEGER,
    power_w REAL,
    basis TEXT,
    reason TEXT NOT NULL
);
CREATE INDEX intervals_by_service ON intervals (service, id);
CREATE TABLE energy (
    node TEXT NOT NULL,
    run TEXT NOT NULL,
    basis TEXT NOT NULL,
    energy_j REAL NOT NULL,
    PRIMARY KEY (node, run)
);
"""
