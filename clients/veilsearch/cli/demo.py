"""`veilsearch demo`: the whole system on this machine, with what each step costs."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from veilsearch.cli.terminal import describe_bytes, describe_cost, print_table, progress_bar
from veilsearch.client.support.wording import counted

if TYPE_CHECKING:
    from veilsearch.client import Client

HOURS = 24
PALETTES, COLOURS = 200, 6
MARKER = "ward-north"


def demo(
    records: Annotated[int, Option(min=100, help="How many records to generate.")] = 50_000,
    rtt_ms: Annotated[float, Option(help="The link's round-trip delay.")] = 40.0,
    bandwidth_mbit: Annotated[float, Option(help="The link's Mbit/s.")] = 100.0,
) -> None:
    """Start the services and a slow link, store generated data, and search it."""
    import tempfile
    import time

    import numpy as np

    from veilsearch.client import Client, IntegrityError, Key
    from veilsearch.services import Services
    from veilsearch.simulator import Link, Proxy

    # A day of hourly heart rates: a resting level, a daily swing that peaks at some hour, and noise.
    random = np.random.default_rng(0)
    level, swing, peak = (random.uniform(*span, (records + 2, 1)) for span in ((55, 90), (3, 20), (0, HOURS)))
    wave = np.cos((np.arange(HOURS) - peak) * 2 * np.pi / HOURS)
    rates = np.rint(level + swing * wave + random.normal(0, 0.5, wave.shape)).astype(int)
    days, (first, second) = rates[:records], rates[records:]
    ids = [f"day-{row:06}" for row in range(records)]
    metadata = [{"ward": MARKER if row % 2 else "ward-south"} for row in range(records)]

    with (
        tempfile.TemporaryDirectory() as scratch,
        Services(Path(scratch, "server")) as services,
        Proxy(services.address, Link(rtt_ms, bandwidth_mbit, bandwidth_mbit)) as proxy,
    ):
        location, key = f"grpc://{proxy.address}", Key.generate()
        print(f"Services run at {services.address}, behind a {rtt_ms:g} ms, {bandwidth_mbit:g} Mbit/s link.")
        with Client(location, key, state_dir=Path(scratch, "owner")) as owner, progress_bar() as progress:
            started = time.perf_counter()
            stored = owner.create_collection("heart-rates", "l1")
            stored.upsert(ids, days, metadata, progress=progress)
            seconds, uploaded, reader_key = (
                time.perf_counter() - started,
                proxy.counters().bytes_up,
                stored.reader_key(),
            )
        print(
            f"Sealed {records:,} generated days of heart rates: {describe_bytes(uploaded)}, {seconds:.1f} s."
        )

        print("\nA second client, with a reader key, looks for the 5 days most like a new one.")
        with Client(location, reader_key, state_dir=Path(scratch, "reader")) as reader:
            collection = reader.collection("heart-rates")
            costs = [("cold query", collection.query(first, k=5).cost), ("warm()", collection.warm())]
            result = collection.query(second, k=5)
        print_table(
            ["id", "distance", "ward"], [(hit.id, hit.distance, hit.metadata["ward"]) for hit in result]
        )
        print()
        print_table(
            ["step", "cost"],
            [(step, describe_cost(cost)) for step, cost in [*costs, ("warm query", result.cost)]],
        )

        nearest = np.argsort(np.abs(days - second).sum(axis=1), kind="stable")[:5]
        if [hit.id for hit in result] != [ids[row] for row in nearest]:
            raise IntegrityError("the hits differ from a scan of the plaintext; please report this")
        files = [file.read_bytes() for file in Path(scratch, "server").rglob("*") if file.is_file()]
        found = sum(
            content.count(word.encode()) for content in files for word in (MARKER, "day-000", "heart-rates")
        )
        print("\nThe hits equal those of a scan of the plaintext.")
        print(f"The name, the ids and a ward appear {counted(found, 'time')} in the server's files.")

        if not (find_spec("ot") and find_spec("highspy")):
            print("\nWith the extra `emd` installed, the demo also uses the solver service.")
            return
        with Client(location, key, state_dir=Path(scratch, "owner")) as owner:
            _outsource(owner)


def _outsource(client: "Client") -> None:
    import numpy as np

    from veilsearch.client import Signature

    random = np.random.default_rng(0)
    query, *palettes = (
        Signature(random.normal(tint, 20, (COLOURS, 3)).round(), random.integers(1, 100, COLOURS))
        for tint in random.uniform(50, 200, (PALETTES + 1, 3))
    )
    stored = client.create_collection("palettes", "emd", "emd-lsh", solver="remote", allow_leakage=True)
    stored.upsert(None, palettes)
    print(f"\nThe nearest of {PALETTES} colour palettes by earth mover's distance, solved in three ways.")
    print("The solver service gets disguised problems, and the client checks its proofs.")
    ways: dict[str, dict[str, Any]] = {
        "on the client": {"solver": "local"},
        "service, transport disguise": {"disguise": "transport"},
        "service, affine disguise": {"disguise": "affine"},
    }
    stored.query(query, 1)  # the service starts its workers
    results = {way: stored.query(query, 1, **options) for way, options in ways.items()}
    print_table(
        ["solved", "id", "distance", "cost"],
        [(way, r[0].id, f"{r[0].distance:.3f}", describe_cost(r.cost)) for way, r in results.items()],
    )
