"""How closely the proxy follows rounds × RTT + bytes / rate. Run it on a quiet machine.

Each case is a median over exchanges on an open connection to a server in another process. The same exchange
without the proxy is shown beside it, and is not subtracted. The exit status is 1 if a case misses.
"""

import argparse
import multiprocessing
import socket
import statistics
import struct
import sys
import time

from reporting import table
from veilsearch.simulator import Link, Proxy

HEADER = struct.Struct("!II")  # the sizes of the request, header included, and of the reply
ZEROS = memoryview(bytes(1 << 20))
SINK = memoryview(bytearray(1 << 20))
BUDGET_S = 0.4  # for repeating one case


def send(sock: socket.socket, size: int) -> None:
    for start in range(0, size, len(ZEROS)):
        sock.sendall(ZEROS[: size - start])


def receive(sock: socket.socket, size: int) -> None:
    while size:
        count = sock.recv_into(SINK[:size])
        if not count:
            raise ConnectionError("the connection closed in the middle of an exchange")
        size -= count


def serve(listener: socket.socket) -> None:
    while True:
        with listener.accept()[0] as sock:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while header := sock.recv(HEADER.size, socket.MSG_WAITALL):
                up, down = HEADER.unpack(header)
                receive(sock, up - HEADER.size)
                send(sock, down)


def exchange_ms(sock: socket.socket, rounds: int, up: int, down: int) -> float:
    start = time.perf_counter()
    for _ in range(rounds):
        sock.sendall(HEADER.pack(up, down))
        send(sock, up - HEADER.size)
        receive(sock, down)
    return (time.perf_counter() - start) * 1000


def median_ms(port: int, rounds: int, up: int, down: int, budget_s: float) -> float:
    with socket.create_connection(("127.0.0.1", port)) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        exchange_ms(sock, 1, HEADER.size, 1)
        times = [exchange_ms(sock, rounds, up, down)]
        while sum(times) < budget_s * 1000:
            times.append(exchange_ms(sock, rounds, up, down))
    return statistics.median(times)


def cases() -> list[tuple[int, int, int, int, int]]:
    """(rtt_ms, mbit, rounds, bytes up a round, bytes down a round)"""
    small = HEADER.size
    queries = [(rtt, mbit, 2, small, 10_000) for rtt in (1, 5, 40, 600) for mbit in (1, 10, 100, 1000)]
    # Half a second of the link's rate, so that any loss of throughput to the delay shows.
    downloads = [(rtt, mbit, 1, small, mbit * 62_500) for rtt in (1, 40, 600) for mbit in (1, 100, 1000)]
    uploads = [(rtt, mbit, 1, mbit * 62_500, small) for rtt in (1, 600) for mbit in (1, 1000)]
    return queries + downloads + uploads


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, help="run only this many, for a quick trial")
    parser.add_argument("--report-only", action="store_true", help="exit with 0 even if a target is missed")
    options = parser.parse_args()
    chosen = cases()[: options.cases]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        multiprocessing.get_context("spawn").Process(target=serve, args=(listener,), daemon=True).start()

    rows = []
    with Proxy(f"127.0.0.1:{port}", ports=1) as proxy:
        direct, proxied = (median_ms(p, 1, HEADER.size, 1, BUDGET_S) for p in (port, proxy.port))
        print(f"With no shaping, a round trip takes {proxied:.3f} ms; without the proxy, {direct:.3f} ms.\n")
        for rtt_ms, mbit, rounds, up, down in chosen:
            proxy.link = Link(rtt_ms, mbit, mbit)
            model = rounds * (rtt_ms + (up + down) * 8 / (mbit * 1000))
            direct = median_ms(port, rounds, up, down, BUDGET_S / 10)
            measured = median_ms(proxy.port, rounds, up, down, BUDGET_S)
            agrees = abs(measured - model) <= max(0.05 * model, 1)
            sizes = [f"{number:,}" for number in (rtt_ms, mbit, rounds, rounds * up, rounds * down)]
            times = [f"{ms:.2f}" for ms in (direct, model, measured)]
            rows.append([*sizes, *times, f"{measured / model:.3f}", "yes" if agrees else "NO"])
    table(
        "RTT, ms|Mbit/s|rounds|bytes up|bytes down|no proxy, ms|model, ms|measured, ms|ratio"
        "|within 5% or 1 ms",
        rows,
    )
    return int(not options.report_only and any(row[-1] == "NO" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
