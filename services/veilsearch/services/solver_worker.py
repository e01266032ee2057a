"""One worker of LPSolverService, as a child process. It answers each request with a reply or a refusal."""

import sys

from veilsearch.services.children import listen, reply
from veilsearch.services.errors import CannotSolve, Refusal

if __name__ == "__main__":
    requests, time_limit_s = listen(), float(sys.argv[1])
    try:
        from veilsearch.services.solving import solve
    except ImportError as error:
        reply(CannotSolve(f"the solver needs the extra `emd` ({error}); pip install 'veilsearch[emd]' there"))
        sys.exit(1)
    reply("ready")
    while True:
        try:
            reply(solve(requests.get(), time_limit_s))
        except Refusal as refusal:
            reply(refusal)
