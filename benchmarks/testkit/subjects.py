"""A collection of each scheme, and objects for it that are a function of a number."""

import multiprocessing
import random

from testkit.oracle import DISTANCES
from testkit.registry import takes
from veilsearch.client.schemes import SCHEMES, scheme_class

METRICS = {
    scheme: metric
    for scheme in SCHEMES
    if (metric := next((metric for metric in ("l2", "hamming", "emd") if takes(scheme, metric)), None))
}
# The one that is left out has one client at a time, and no payloads.
SHARED = [scheme for scheme in METRICS if scheme != "oblivious"]


def create(client, scheme):
    options = {} if scheme in SHARED else {"filters": True, "candidates": 16}
    return client.create_collection(scheme, METRICS[scheme], scheme, allow_leakage=True, **options)


def point(scheme, number):
    draw = random.Random(number)
    if METRICS[scheme] == "hamming":
        return [int(draw.random() < 0.03) for _ in range(64)]  # near enough for a masked lookup to find
    return [draw.randrange(100) for _ in range(4)]


def item(scheme, number):
    """A signature has one point, so that the oracle for vectors also gives its distances."""
    return ([point(scheme, number)], [1]) if METRICS[scheme] == "emd" else point(scheme, number)


def distance(scheme, one, other):
    metric = "hamming" if METRICS[scheme] == "hamming" else "l2"
    return DISTANCES[metric](point(scheme, one), point(scheme, other))


def upsert(collection, numbers, group, payload=None, **more):
    """Each record's metadata says which object it must have. The first gets the payload."""
    if payload and collection.name in SHARED:
        more["payloads"] = [payload] + [None] * (len(numbers) - 1)
    objects = [item(collection.name, number) for number in numbers]
    return collection.upsert(None, objects, [{"n": number, "group": group} for number in numbers], **more)


def is_answer(scheme, query, found, records, k):
    """Whether (distance, id) pairs are brute force's on {id: number}, or if approximate, some of its own."""
    if any(id not in records or abs(d - distance(scheme, query, records[id])) > 1e-6 for d, id in found):
        return False
    if not scheme_class(scheme).exact:
        return len({id for _, id in found}) == len(found) <= k
    return found == sorted((distance(scheme, query, number), id) for id, number in records.items())[:k]


def processes():
    """Children start from a process that has the libraries loaded and has never used gRPC."""
    context = multiprocessing.get_context("forkserver")
    modules = [scheme_class(scheme).__module__ for scheme in METRICS]
    context.set_forkserver_preload(["veilsearch.client.client", "grpc", "pytest", *modules])
    return context
