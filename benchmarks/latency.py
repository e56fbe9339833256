"""Simulated network latency: a loopback proxy that delays every packet."""

import asyncio
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import psycopg
from psycopg.conninfo import make_conninfo

from benchmarks.harness import Bench


@contextmanager
def add_latency(bench: Bench, round_trip_seconds: float) -> Iterator[Bench]:
    """Yield a copy of `bench` whose connections pass through a proxy that adds `round_trip_seconds`."""
    if not round_trip_seconds:
        yield bench
        return
    host, port, loop = bench.conn.info.host, bench.conn.info.port, asyncio.new_event_loop()

    async def forward_stream(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async def deliver_packets() -> None:
            while (packet := await queue.get())[1]:
                await asyncio.sleep(packet[0] - time.monotonic())
                writer.write(packet[1])
            writer.close()

        queue: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()
        delivery_task = asyncio.create_task(deliver_packets())
        with suppress(OSError):
            while payload := await reader.read(2**20):
                queue.put_nowait((time.monotonic() + round_trip_seconds / 2, payload))
        queue.put_nowait((0, b""))
        await delivery_task

    async def handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        is_unix_socket = host.startswith("/")
        upstream = await (
            asyncio.open_unix_connection(f"{host}/.s.PGSQL.{port}")
            if is_unix_socket
            else asyncio.open_connection(host, port)
        )
        await asyncio.gather(forward_stream(reader, upstream[1]), forward_stream(upstream[0], writer))

    server = loop.run_until_complete(asyncio.start_server(handle_connection, "127.0.0.1", 0))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    url = make_conninfo(bench.url, host="127.0.0.1", port=server.sockets[0].getsockname()[1])
    try:
        with psycopg.connect(url, autocommit=True, options="-c jit=off") as conn:
            yield replace(bench, url=url, conn=conn)
    finally:
        loop.call_soon_threadsafe(server.close)
