"""Which of the registered schemes the shared suites run on."""

from veilsearch.client import InvalidInput
from veilsearch.client.schemes import SCHEMES, scheme_class


def takes(scheme, metric):
    kind = scheme_class(scheme)
    try:
        kind.check_metric(metric, kind.parse_options({}))
    except InvalidInput:
        return False
    return True


ALL_VECTOR_SCHEMES = [scheme for scheme in SCHEMES if takes(scheme, "l2")]
# oblivious has one client, a round for each query, and no payloads, reader keys or unbounded k. The cases
# that need those have their own forms in tests/client/engines/oblivious.
VECTOR_SCHEMES = [scheme for scheme in ALL_VECTOR_SCHEMES if scheme != "oblivious"]
EXACT_SCHEMES = [scheme for scheme in VECTOR_SCHEMES if scheme_class(scheme).exact]
