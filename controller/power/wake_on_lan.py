"""Sends the magic packet of Wake-on-LAN."""

import asyncio
import socket

from joulepace.controller.power.settings import WakeOnLanSettings


async def send_magic_packet(settings: WakeOnLanSettings) -> None:
    """Broadcast six bytes of ones and then the MAC address 16 times. Raises `OSError`."""
    destination = settings.destination
    found = await asyncio.get_running_loop().getaddrinfo(
        destination.host, destination.port, family=socket.AF_INET, type=socket.SOCK_DGRAM
    )
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
        sender.setblocking(False)
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        sender.sendto(b"\xff" * 6 + settings.mac_bytes * 16, found[0][4])
