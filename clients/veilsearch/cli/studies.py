"""The commands under `veilsearch study`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from veilsearch.cli.anonymize import BasketFile, BasketFlags, split_lists
from veilsearch.cli.options import ClientFlags, FileFlags, comma_separated
from veilsearch.cli.study_options import (
    File,
    LinkFlags,
    Metric,
    Out,
    Queries,
    Repeats,
    Seed,
    deployment,
    print_study,
    whole_numbers,
)
from veilsearch.client.errors import InvalidInput

IN_A_FOLDER = ("yeast.csv", "mush.csv", "shuttle.csv", "temps.csv.gz")  # the paper's data sets
FEWEST_RECORDS = 100  # of a synthetic set


def study_lambda(
    file: File,
    metric: Metric,
    link: LinkFlags,
    flags: FileFlags,
    connection: ClientFlags,
    k: Annotated[
        list[int] | None, Option("-k", min=1, help="Neighbours to find. Repeatable; by default 1 and 10.")
    ] = None,
    queries: Queries = 30,
    seed: Seed = 0,
    repeats: Repeats = 3,
    out: Out = None,
) -> None:
    """Time ehi at each λ (nodes_per_round), beside auto and the paper's EHI. By default on all profiles."""
    from veilsearch.simulator import PROFILES
    from veilsearch.simulator.studies.lambda_sweep import LambdaSettings, run_study

    links = link.links(list(PROFILES), connection.at)
    settings = LambdaSettings(file.name, metric, queries, repeats, seed, links, sorted(set(k or (1, 10))))
    workload = settings.hold_out(flags.read(file, metric).objects)
    print_study(run_study, workload, settings, deployment(connection), out)


def study_compare(
    file: File,
    metric: Metric,
    link: LinkFlags,
    flags: FileFlags,
    connection: ClientFlags,
    schemes: Annotated[
        str | None, Option(metavar="NAME,NAME", help="The schemes to try; by default, all that fit.")
    ] = None,
    allow_leakage: Annotated[
        bool,
        Option("--allow-leakage", help="With --at, also try schemes that show the server much of the data."),
    ] = False,
    k: Annotated[int, Option("-k", min=1, help="Neighbours to find.")] = 10,
    queries: Queries = 10,
    seed: Seed = 0,
    repeats: Repeats = 3,
    out: Out = None,
) -> None:
    """Try every scheme that fits a file on one link, by default wan, and recommend one."""
    from veilsearch.simulator.studies.compare import CompareSettings, run_study

    (link_name, shape), *others = link.links(["wan"], connection.at).items()
    if others:
        raise InvalidInput("compare runs on one link; give one --profile, or a link of your own")
    names = comma_separated(schemes) or []
    settings = CompareSettings(
        file.name, metric, queries, repeats, seed, link_name, shape, names, allow_leakage, k
    )
    workload = settings.hold_out(flags.read(file, metric).objects)
    print_study(run_study, workload, settings, deployment(connection), out)


def study_paper(
    paths: Annotated[
        list[Path],
        Argument(
            metavar="FILE...",
            help=f"Data files, or a folder that holds {', '.join(IN_A_FOLDER)}. The sweeps use the last.",
        ),
    ],
    flags: FileFlags,
    connection: ClientFlags,
    metric: Annotated[
        str | None, Option(help="The distance. By default the paper's: jaccard for MUSH, otherwise l1.")
    ] = None,
    sizes: Annotated[
        str, Option(metavar="N,N", help="The sizes of Figure 9's synthetic sets; '' leaves it out.")
    ] = "50000,100000,150000,200000",
    queries: Queries = 25,
    seed: Seed = 0,
    repeats: Repeats = 4,
    out: Out = None,
) -> None:
    """Repeat Tables 5 to 7 and Figures 8 to 12 of the metric-search paper, beside its published values."""
    from veilsearch.simulator.studies.paper import PaperSettings, run_study
    from veilsearch.simulator.studies.published import paper_name

    if min(counts := whole_numbers(sizes, "--sizes"), default=FEWEST_RECORDS) < FEWEST_RECORDS:
        raise InvalidInput(f"each of --sizes must be at least {FEWEST_RECORDS} records")
    files = [file for path in paths for file in _files(path)]
    metrics = {
        file.name: metric or ("jaccard" if paper_name(file.name) == "MUSH" else "l1") for file in files
    }
    if len(metrics) < len(files):
        raise InvalidInput("two of the files have the same name, which labels their rows; rename one")
    settings = PaperSettings(metrics, counts, queries, seed, repeats)
    objects = {file.name: flags.read(file, metrics[file.name]).objects for file in files}
    print_study(run_study, objects, settings, deployment(connection), out)


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if not (found := [file for name in IN_A_FOLDER for file in sorted(path.rglob(name))[:1]]):
        raise InvalidInput(f"{path} holds none of {', '.join(IN_A_FOLDER)}; name the files instead")
    return found


def study_images(
    folder: Annotated[
        Path, Argument(metavar="FOLDER", help="Images, in a subfolder for each category.", show_default=False)
    ],
    link: LinkFlags,
    parts: Annotated[str, Option(metavar="NAME,NAME", help="The parts to run.")] = "growth,solver,privacy",
    sizes: Annotated[
        str, Option(metavar="N,N", help="Collection sizes. Collages make up what the folder lacks.")
    ] = "1000,4000,16000",
    points: Annotated[str, Option(metavar="N,N", help="Signature sizes, for the solvers.")] = "8,16,32",
    queries: Annotated[int, Option(min=1, help="Queries in each repeat.")] = 50,
    seed: Seed = 0,
    repeats: Repeats = 3,
    out: Out = None,
) -> None:
    """Measure image search as it grows, outsourced EMD on each link, and what partial hashes hide."""
    from veilsearch.simulator.studies.images import ImageSettings, run_study

    settings = ImageSettings(
        comma_separated(parts) or [],
        whole_numbers(sizes, "--sizes"),
        whole_numbers(points, "--points"),
        link.links(["lan", "wan", "mobile"]),
        queries,
        seed,
        repeats,
    )
    print_study(run_study, folder, settings, out)


def study_anonymize(
    file: BasketFile,
    flags: BasketFlags,
    draw: Annotated[
        int, Option(min=1, help="With nothing named as sensitive, each repeat draws this many items.")
    ] = 10,
    p: Annotated[str, Option("-p", metavar="P,P", help="The privacy degrees to try.")] = "2,5,10,20",
    methods: Annotated[
        list[str] | None, Option(metavar="NAME,NAME", help="The methods to compare; by default, all.")
    ] = None,
    memory: Annotated[bool, Option(help="Trace each method's memory, in a slower second run.")] = True,
    indexes: Annotated[bool, Option(help="Also compare the kd-tree, the spill tree and LSH.")] = True,
    seed: Seed = 0,
    repeats: Repeats = 3,
    out: Out = None,
) -> None:
    """Compare the anonymising methods as p varies, and the neighbour indexes behind them."""
    from veilsearch.simulator.studies.anonymize import AnonymizeSettings, run_study

    if not (degrees := whole_numbers(p, "-p")):
        raise InvalidInput("-p needs a privacy degree or several, as in 5,10")
    baskets, items = flags.read(file)
    settings = AnonymizeSettings(
        data=file.name,
        sensitive=sorted(items),
        draw=draw,
        degrees=degrees,
        methods=split_lists(methods),
        memory=memory,
        indexes=indexes,
        seed=seed,
        repeats=repeats,
    )
    print_study(run_study, baskets, settings, out)
