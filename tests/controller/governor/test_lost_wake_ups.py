"""Lost wake-ups lengthen a node's measured boot, and must not thereby delay the next one."""

from joulepace.controller.governor.parking import Command, Parker, ParkingGrant, ServerState
from joulepace.controller.governor.power_records import PowerRecords


def test_a_wake_up_is_repeated_every_six_intervals_however_long_a_boot_has_taken():
    records = PowerRecords()
    records.on_woken("n", -100.0, was_off=True)
    records.on_booted("n", 0.0)
    parker = Parker(1.0, records, {"n": "off"})
    servers = {"n": ServerState("ready", healthy=False, requests=0)}
    woken_s = [
        now_s
        for now_s in range(15)
        if Command("wake", "n") in parker.on_sample(ParkingGrant(), servers, (), now_s)
    ]
    assert woken_s == [0, 6, 12]
