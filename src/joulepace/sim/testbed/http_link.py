"""Speaks HTTP/1.1 over asyncio streams, for the testbed's back ends and clients."""

import asyncio

import h11


class HttpLink:
    """A link is one end of an HTTP connection, which sends and receives whole messages."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, *, is_server: bool
    ) -> None:
        self._state = h11.Connection(h11.SERVER if is_server else h11.CLIENT)
        self._reader = reader
        self._writer = writer

    def send(self, head: h11.Request | h11.Response, body: bytes = b"") -> None:
        events = [head, h11.Data(body), h11.EndOfMessage()]
        self._writer.write(b"".join(self._state.send(event) or b"" for event in events))

    async def receive(self) -> h11.Request | h11.Response | None:
        """Read a whole message and return its head, or None if the peer closes or breaks HTTP."""
        head = None
        try:
            while True:
                event = self._state.next_event()
                if event is h11.NEED_DATA:
                    self._state.receive_data(await self._reader.read(1 << 16))
                elif isinstance(event, h11.Request | h11.Response):
                    head = event
                elif isinstance(event, h11.EndOfMessage):
                    return head
                elif isinstance(event, h11.ConnectionClosed):
                    return None
        except (OSError, h11.RemoteProtocolError):
            return None

    def reuse(self) -> bool:
        """Get ready for the next exchange, and return whether the link can carry one."""
        if self._state.our_state is self._state.their_state is h11.DONE:
            self._state.start_next_cycle()
            return True
        return False

    def close(self) -> None:
        self._writer.close()
