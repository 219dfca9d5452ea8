"""Lists the models of plug, by the names that `model` takes."""

from joulepace.controller.power.plug import Plug
from joulepace.controller.power.shelly import Shelly
from joulepace.controller.power.shelly_gen1 import ShellyGen1
from joulepace.controller.power.tasmota import Tasmota

MODELS: dict[str, type[Plug]] = {
    "shelly": Shelly,
    "shelly-gen1": ShellyGen1,
    "tasmota": Tasmota,
}
