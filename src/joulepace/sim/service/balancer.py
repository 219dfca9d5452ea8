"""Stands in for one service's backend in HAProxy, and for its nodes' power switches."""

from collections.abc import Mapping

from joulepace.controller.governor.parking import Admin, Command, ServerState
from joulepace.sim.service.plant import Plant


class SimBalancer:
    """The balancer shows and changes a service's servers in the plant, and obeys at once."""

    def __init__(self, plant: Plant, service: int) -> None:
        self._plant = plant
        self._service = service
        self._indices = {node.name: index for index, node in enumerate(plant.nodes)}
        self._admin: dict[str, Admin] = dict.fromkeys(self._indices, "ready")
        self._weights = dict.fromkeys(self._indices, 1)

    def read(self) -> dict[str, ServerState]:
        """Return each server's state."""
        states = {}
        for name, index in self._indices.items():
            requests, served, _ = self._plant.server(index, self._service)
            is_up = self._plant.is_up(self._plant.nodes[index])
            states[name] = ServerState(
                self._admin[name], is_up, requests, True, served, self._weights[name]
            )
        return states

    def set_weights(self, weights: Mapping[str, int]) -> None:
        self._weights.update(weights)
        for name in weights:
            self._apply(name)

    def execute(self, command: Command) -> None:
        """Carry out one of the parker's commands."""
        node = self._plant.nodes[self._indices[command.node]]
        if command.verb == "power-off":
            node.power_off(self._plant.now_s)
        elif command.verb == "wake":
            node.wake(self._plant.now_s)
        else:
            self._admin[node.name] = "ready" if command.verb == "ready-when-up" else command.verb
            self._apply(node.name)

    def _apply(self, name: str) -> None:
        weight = self._weights[name] if self._admin[name] == "ready" else 0
        self._plant.nodes[self._indices[name]].set_weight(self._service, weight)
