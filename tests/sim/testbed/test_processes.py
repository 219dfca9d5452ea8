import pytest

from joulepace.common.errors import JoulepaceError
from joulepace.sim.testbed import processes


def test_a_port_is_not_handed_out_again_before_its_server_has_started(monkeypatch):
    port = processes.free_port()
    monkeypatch.setattr(processes.secrets, "randbelow", lambda limit: port - 10_000)
    with pytest.raises(JoulepaceError, match="no port"):
        processes.free_port()
