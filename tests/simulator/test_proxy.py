"""The shaping proxy, between real sockets. Times are checked only from below."""

import asyncio
import os
import random
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

from veilsearch.cli.proxy import proxy as proxy_command
from veilsearch.client.errors import InvalidInput, Unavailable
from veilsearch.simulator import PROFILES, Counters, Link, Proxy
from veilsearch.simulator.ports import bind_listeners
from veilsearch.simulator.relay import MAX_IN_FLIGHT_BYTES

PATIENCE_S = 30


class Target:
    """Three listening ports, whose side of each connection the test plays itself."""

    def __init__(self, stack):
        self.stack = stack
        self.listeners = [stack.enter_context(s) for s in bind_listeners("127.0.0.1", 0, 3, ("127.0.0.1", 1))]
        self.port = self.listeners[0].getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"

    def proxy(self, **link):
        return self.stack.enter_context(Proxy(self.address, Link(**link)))

    def dial(self, port):
        return self.stack.enter_context(socket.create_connection(("127.0.0.1", port), PATIENCE_S))

    def connect(self, port, offset=0):
        client = self.dial(port + offset)
        self.listeners[offset].settimeout(PATIENCE_S)
        server = self.stack.enter_context(self.listeners[offset].accept()[0])
        server.settimeout(PATIENCE_S)
        return client, server


@pytest.fixture
def target():
    with ExitStack() as stack:
        yield Target(stack)


def receive(sock, size):
    data = bytearray()
    while len(data) < size and (chunk := sock.recv(min(size - len(data), 1 << 20))):
        data += chunk
    return data


def transfer(sender, receiver, data):
    thread = threading.Thread(target=sender.sendall, args=(data,))
    thread.start()
    assert receive(receiver, len(data)) == data
    thread.join()


def round_trip(client, server):
    transfer(client, server, b"ping")
    transfer(server, client, b"pong!")


def assert_silent(sock):
    sock.settimeout(0.15)
    with pytest.raises(TimeoutError):
        sock.recv(1)
    sock.settimeout(PATIENCE_S)


@contextmanager
def takes_at_least(seconds):
    start = time.monotonic()
    yield
    assert time.monotonic() - start >= seconds


def test_each_port_reaches_its_own_and_every_byte_is_counted(target):
    proxy = target.proxy()
    assert proxy.address == f"127.0.0.1:{proxy.port}"
    rng = random.Random(0)
    for offset in range(3):
        client, server = target.connect(proxy.port, offset)
        for up, down in [(1, 1), (100, 3_000_000), (700_000, 17)]:
            before = proxy.counters()
            transfer(client, server, rng.randbytes(up))
            transfer(server, client, rng.randbytes(down))
            spent = proxy.counters() - before
            assert (spent.bytes_up, spent.bytes_down, spent.total) == (up, down, up + down)


def test_a_new_link_applies_to_an_open_connection(target):
    proxy = target.proxy(rtt_ms=30)
    ends = target.connect(proxy.port)
    with takes_at_least(0.03):
        round_trip(*ends)
    proxy.link = Link(rtt_ms=np.int64(200))
    assert proxy.link == Link(rtt_ms=200)
    with takes_at_least(0.2):
        round_trip(*ends)


def test_lifting_the_limit_frees_a_transfer_under_way(target):
    proxy = target.proxy(up_mbit=0.1)
    client, server = target.connect(proxy.port)
    threading.Timer(0.1, setattr, (proxy, "link", Link())).start()
    transfer(client, server, bytes(20_000_000))  # half an hour at the first rate


@pytest.mark.parametrize("direction", ["up_mbit", "down_mbit"])
def test_bandwidth_is_shared_by_all_ports(target, direction):
    proxy = target.proxy(**{direction: 8})
    pairs = [target.connect(proxy.port, offset) for offset in range(3)]
    order = 1 if direction == "up_mbit" else -1
    with takes_at_least(0.3), ThreadPoolExecutor() as pool:
        list(pool.map(lambda pair: transfer(*pair[::order], bytes(100_000)), pairs))


def test_a_bulk_transfer_does_not_shut_out_another_connection(target):
    proxy = target.proxy(up_mbit=0.1)
    bulk, _ = target.connect(proxy.port)
    bulk.sendall(bytes(60_000))
    round_trip(*target.connect(proxy.port, 1))
    assert proxy.counters().bytes_up < 60_000


def test_jitter_keeps_the_order(target):
    client, server = target.connect(target.proxy(rtt_ms=2, jitter_ms=60, up_mbit=20).port)
    transfer(client, server, random.Random(1).randbytes(500_000))


@pytest.mark.parametrize("link", [{}, {"rtt_ms": 20, "down_mbit": 200, "jitter_ms": 5}])
def test_half_close(target, link):
    client, server = target.connect(target.proxy(**link).port)
    client.sendall(b"request")
    client.shutdown(socket.SHUT_WR)
    assert receive(server, 100) == b"request"
    reply = random.Random(2).randbytes(5_000_000)
    threading.Thread(target=lambda: (server.sendall(reply), server.close())).start()
    assert receive(client, len(reply) + 1) == reply


def fill(sock, limit):
    """Send until the socket stays blocked, and return how much it took."""
    sock.settimeout(1)
    sent, block = 0, bytes(1 << 20)
    with pytest.raises(TimeoutError):
        while sent < limit:
            sent += sock.send(block)
    return sent


def test_a_receiver_that_does_not_read_holds_the_sender_back(target):
    client, server = target.connect(target.proxy().port)
    sent = fill(client, MAX_IN_FLIGHT_BYTES)
    client.close()
    assert len(receive(server, sent + 1)) == sent


def test_the_link_holds_600_ms_of_a_gigabit_but_not_without_bound(target):
    client, _ = target.connect(target.proxy(rtt_ms=600_000).port)
    assert fill(client, 2 * MAX_IN_FLIGHT_BYTES) >= 75_000_000


def test_a_stall_silences_old_and_new_connections_and_loses_nothing(target):
    proxy = target.proxy()
    old = target.connect(proxy.port)
    proxy.stall()
    ends = [*old, *target.connect(proxy.port)]
    for end in ends:
        end.sendall(b"held")
        end.shutdown(socket.SHUT_WR)
    for end in ends:
        assert_silent(end)
    assert proxy.counters() == Counters(0, 0)
    proxy.resume()
    assert [receive(end, 100) for end in ends] == [b"held"] * 4


def test_a_reply_can_be_lost_after_its_request_got_through(target):
    proxy = target.proxy()
    client, server = target.connect(proxy.port)
    proxy.stall(up=False)
    transfer(client, server, b"commit")
    server.sendall(b"done")
    assert_silent(client)
    proxy.cut()
    proxy.resume()
    for end in (client, server):
        with pytest.raises(ConnectionResetError):
            end.recv(1)
    assert proxy.counters() == Counters(6, 0)
    round_trip(*target.connect(proxy.port))


def test_a_cut_reaches_a_connection_made_just_before(target):
    proxy = target.proxy()
    for _ in range(50):
        client = target.dial(proxy.port)
        proxy.cut()
        with pytest.raises(ConnectionResetError):
            client.recv(1)


def test_a_reset_crosses_the_link(target):
    client, server = target.connect(target.proxy(rtt_ms=100).port)
    client.sendall(b"unread")
    server.recv(1)
    with takes_at_least(0.05), pytest.raises(ConnectionResetError):
        server.close()
        client.recv(1)


def test_a_target_port_without_a_listener_closes_the_connection(target, capfd):
    proxy = target.proxy()
    target.listeners[2].close()
    assert target.dial(proxy.port + 2).recv(1) == b""
    round_trip(*target.connect(proxy.port))
    assert capfd.readouterr().err == ""


async def test_inside_an_event_loop_and_from_threads(target):
    proxy = target.proxy(rtt_ms=1)
    round_trip(*target.connect(proxy.port))
    snapshots = await asyncio.gather(*(asyncio.to_thread(proxy.counters) for _ in range(50)))
    assert set(snapshots) == {Counters(4, 5)}


def test_closing_frees_the_ports_and_keeps_the_count(target):
    with Proxy(target.address) as proxy:
        round_trip(*target.connect(proxy.port))
    proxy.close()
    assert proxy.counters() == Counters(4, 5)
    with pytest.raises(Unavailable, match="closed"):
        proxy.cut()
    with Proxy(target.address, listen=proxy.port) as again:
        round_trip(*target.connect(again.port))


def test_a_dead_relay_is_an_error(target):
    proxy = target.proxy()
    os.kill(proxy._relay.pid, signal.SIGKILL)
    with pytest.raises(Unavailable, match="ended with status -9"):
        proxy.counters()


def test_a_port_in_use_is_named(target):
    first = target.proxy()
    with pytest.raises(Unavailable, match=f"{first.address}: address already in use"):
        Proxy(target.address, listen=first.port)


def test_bad_arguments_are_refused(target):
    for address in ["7400", "127.0.0.1", "127.0.0.1:x", "127.0.0.1:65535", f"grpc://{target.address}", ""]:
        with pytest.raises(InvalidInput, match="target"):
            Proxy(address)
    for arguments in [{"listen": -1}, {"listen": 65535}, {"ports": 0}, {"link": "wan"}]:
        with pytest.raises(InvalidInput, match=next(iter(arguments))):
            Proxy(target.address, **arguments)
    with pytest.raises(InvalidInput, match="overlap"):
        Proxy(target.address, listen=target.port + 2)


@pytest.mark.parametrize("field", ["rtt_ms", "jitter_ms", "down_mbit", "up_mbit"])
def test_bad_links_are_refused(field):
    for value in [-1, float("nan"), float("inf"), "40", True, 0 if field.endswith("mbit") else None]:
        with pytest.raises(InvalidInput, match=field):
            Link(**{field: value})


@contextmanager
def command(target, *options):
    program = [sys.executable, "-c", "import typer, veilsearch.cli.proxy as m; typer.run(m.proxy)"]
    arguments = [*program, "--to", target.address, "--listen", "0", *options]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(arguments, text=True, start_new_session=True, **pipes) as process:
        try:
            banner = process.stderr.readline()
            yield process, int(re.search(r":(\d+) to", banner)[1]), banner
        finally:
            process.kill()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_the_command_prints_its_counters_when_stopped(target, stop):
    with command(target, "--profile", "mobile", "--up-mbit", "2") as (process, port, banner):
        assert "80 ms round trip, 10 Mbit/s down, 2 Mbit/s up" in banner
        with takes_at_least(PROFILES["mobile"].rtt_ms / 1000):
            round_trip(*target.connect(port, 2))
        os.killpg(process.pid, stop)  # the whole group, as a terminal does
        out, err = process.communicate(timeout=PATIENCE_S)
    assert (process.returncode, out.splitlines()[1].split(), err) == (0, ["4", "5", "9"], "")


def test_the_command_stalls_and_heals_on_schedule(target):
    with command(target, "--stall-every-s", "0.3", "--stall-s", "0.25") as (_, port, _):
        ends = target.connect(port)
        give_up = time.monotonic() + PATIENCE_S
        while (start := time.monotonic()) < give_up:
            round_trip(*ends)
            if time.monotonic() - start > 0.2:
                return
    pytest.fail("the link never stalled")


def test_the_command_cuts_on_schedule(target):
    with command(target, "--cut-every-s", "0.2") as (_, port, _):
        for _ in range(2):
            with pytest.raises(ConnectionResetError):
                target.dial(port).recv(1)


def test_the_relay_ends_with_a_killed_parent(target):
    with command(target) as (process, port, _):
        client, server = target.connect(port)
        round_trip(client, server)
        process.kill()
        process.communicate(timeout=PATIENCE_S)  # the relay holds stderr open for as long as it lives
        assert client.recv(1) == b""


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"profile": "dialup"}, "lan, wan, mobile, satellite"),
        ({"bandwidth_mbit": 0}, "at least 0.001"),
        ({"cut_every_s": 0}, "--cut-every-s"),
        ({"stall_s": 1}, "need both"),
        ({"stall_s": 2, "stall_every_s": 1}, "shorter"),
    ],
)
def test_the_command_refuses_bad_options(target, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        proxy_command(to=target.address, listen=0, **options)
