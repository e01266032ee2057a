"""LPSolverService and the two disguises, against POT and against solvers that misbehave."""

import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import grpc
import numpy as np
import ot
import pytest

from testkit.waiting import eventually, is_running
from veilsearch.client import Client, IntegrityError, InvalidInput, Key, Unavailable
from veilsearch.client.metrics.disguises import DISGUISES, AffineDisguise, TransportDisguise
from veilsearch.client.metrics.emd import TransportProblem
from veilsearch.client.transport.meter import Meter
from veilsearch.services import Services, solving
from veilsearch.v1.solver_pb2 import Problem, Solution, SolveReply, SolveRequest
from veilsearch.v1.solver_pb2_grpc import LPSolverServiceServicer, add_LPSolverServiceServicer_to_server

each_disguise = pytest.mark.parametrize("kind", DISGUISES.values(), ids=DISGUISES)


def transport(rng, height, width, scale=1.0, skew=1):
    supplies, demands = rng.random(height) ** skew, rng.random(width) ** skew
    return TransportProblem(
        supplies / supplies.sum(), demands / demands.sum(), rng.random((height, width)) * scale
    )


def outsource(client, disguises, meter=None):
    solutions = client._driver.solve([disguise.problem for disguise in disguises], meter or Meter())
    return [disguise.reveal(solution) for disguise, solution in zip(disguises, solutions, strict=True)]


def solved(disguise):
    return solving.solve(SolveRequest(problems=[disguise.problem]), 10).solutions[0]


@each_disguise
def test_outsourced_values_equal_pot_within_the_stated_rounding(location, key, kind):
    rng = np.random.default_rng(0)
    problems = [
        transport(rng, *rng.integers(1, 20, 2), scale, skew)
        for scale in (0, 1e-9, 1, 1e12)
        for skew in (0, 1, 20)
        for _ in range(6)
    ]
    disguises, meter = list(map(kind, problems)), Meter()
    with Client(location, key) as client:
        values = outsource(client, disguises, meter)
    for (supplies, demands, costs), disguise, value in zip(problems, disguises, values, strict=True):
        unit = costs.max() or 1
        assert abs(value - ot.emd2(supplies, demands, costs / unit) * unit) <= disguise.error <= 2e-5 * unit
    assert meter.rounds == 1


def test_a_program_with_minute_weights_is_not_taken_for_infeasible(monkeypatch):
    problem = transport(np.random.default_rng(9), 8, 8, skew=20)
    monkeypatch.setattr(os, "urandom", random.Random(0).randbytes)  # HiGHS's presolve rejects two of these
    for disguise in map(AffineDisguise, [problem] * 20):
        assert disguise.reveal(solved(disguise)) == pytest.approx(ot.emd2(*problem), abs=disguise.error)


def test_the_largest_transport_problem_is_solved(client):
    problem = transport(np.random.default_rng(0), 1024, 1024)
    [value] = outsource(client, [TransportDisguise(problem)])
    assert value == pytest.approx(ot.emd2(*problem), abs=1e-6)
    with pytest.raises(InvalidInput, match="affine disguise takes up to"):
        AffineDisguise(problem)


@each_disguise
def test_each_disguise_of_one_problem_is_new(kind):
    problem = transport(np.random.default_rng(0), 5, 5)
    assert kind(problem).problem != kind(problem).problem


@each_disguise
def test_an_altered_solution_is_refused_or_still_right(kind):
    rng, refused = np.random.default_rng(0), 0
    disguise = kind(transport(rng, 6, 5))
    honest = solved(disguise)
    truth = disguise.reveal(honest)
    for _ in range(500):
        lie = Solution.FromString(honest.SerializeToString())
        part = getattr(lie, lie.WhichOneof("kind"))
        field, data = part.ListFields()[rng.integers(len(part.ListFields()))]
        altered = bytearray(data)
        altered[rng.integers(len(data))] ^= 1 << rng.integers(8)
        setattr(part, field.name, bytes(altered))
        try:
            assert disguise.reveal(lie) == pytest.approx(truth, abs=disguise.error)
        except IntegrityError:
            refused += 1
    assert refused > 50
    with pytest.raises(IntegrityError):
        disguise.reveal(Solution())


@each_disguise
def test_a_feasible_flow_that_is_not_the_cheapest_is_refused(kind):
    disguise = kind(transport(np.random.default_rng(0), 6, 6))
    honest = solved(disguise)
    asked = getattr(disguise.problem, disguise.problem.WhichOneof("kind"))
    asked.costs = np.frombuffer(asked.costs, "<u4" if kind is TransportDisguise else "<f8")[::-1].tobytes()
    lazy = solved(disguise)
    name = lazy.WhichOneof("kind")
    for duals in (getattr(lazy, name).duals, getattr(honest, name).duals):
        getattr(lazy, name).duals = duals
        with pytest.raises(IntegrityError, match="not the optimum"):
            disguise.reveal(lazy)


def whole(*values):
    return np.array(values, "<u4").tobytes()


def program(**changes):
    problem = AffineDisguise(transport(np.random.default_rng(0), 2, 2)).problem
    for name, value in changes.items():
        setattr(problem.program, name, value)
    return problem


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (Problem(), "does not know"),
        (Problem(transport={"supplies": b"abc"}), "not a multiple"),
        (Problem(transport={"supplies": whole(*[1] * 1025), "demands": whole(1025)}), "from 1 to 1024"),
        (Problem(transport={"supplies": whole(1), "demands": whole(1)}), "a cost for each"),
        (Problem(transport={"supplies": whole(1), "demands": whole(2), "costs": whole(0)}), "equal sums"),
        (program(costs=bytes(8 * 65_537)), "from 1 to 65536"),
        (program(columns=whole(*[99] * 16)), "do not fit"),
        (program(costs=np.full(4, np.nan).tobytes()), "NaN"),
        (program(columns=whole(*[0] * 16)), "twice"),
        (program(upper=np.full(9, np.inf).tobytes()), "no optimum"),
    ],
)
def test_a_malformed_problem_is_refused_and_the_service_goes_on(client, problem, message):
    with pytest.raises(InvalidInput, match=message):
        client._driver.solve([problem] * 100, Meter())
    assert outsource(
        client, [TransportDisguise(TransportProblem(np.ones(1), np.ones(1), np.ones((1, 1))))]
    ) == [1]


def workers_of(services):
    tasks = Path(f"/proc/{services.pids['lp']}/task").glob("*/children")
    return [int(pid) for children in tasks for pid in children.read_text().split()]


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="it finds the workers through /proc")
@pytest.mark.slow
def test_workers_start_late_are_ended_when_stalled_and_are_never_orphaned(tmp_path, key):
    small = [TransportDisguise(transport(np.random.default_rng(0), 3, 3))]
    with (
        Services(tmp_path / "data", solver_workers=1, solve_limit_s=1) as services,
        Client(services.location, key) as client,
    ):
        assert not workers_of(services)
        answer = outsource(client, small)
        [stalled] = workers_of(services)
        os.kill(stalled, signal.SIGSTOP)
        with pytest.raises(Unavailable, match="not solved within 1 s"):
            outsource(client, small)
        eventually(lambda: not is_running(stalled))

        assert outsource(client, small) == answer
        [worker] = workers_of(services)
        os.kill(services.pids["lp"], signal.SIGKILL)
        eventually(lambda: not is_running(worker))


def test_without_the_extra_the_services_start_and_the_solver_names_it(tmp_path, key, monkeypatch):
    (tmp_path / "highspy.py").write_text("raise ImportError('No module named highspy')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with (
        Services(tmp_path / "data") as services,
        Client(services.location, key) as client,
        pytest.raises(Unavailable, match=r"veilsearch\[emd\]"),
    ):
        client._driver.solve([program()], Meter())


@contextmanager
def solver_that(answers):
    class Servicer(LPSolverServiceServicer):
        def Solve(self, requests, context):
            for request in requests:
                yield from answers(request, context)

    server = grpc.server(ThreadPoolExecutor(4))
    add_LPSolverServiceServicer_to_server(Servicer(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(0)


def lies(request, context):
    reply = solving.solve(request, 10)
    yield SolveReply(solutions=reply.solutions[::-1])


def omits(request, context):
    yield SolveReply(solutions=solving.solve(request, 10).solutions[1:])


def stalls(request, context):
    while context.is_active():
        time.sleep(0.05)
    yield from ()


def dies(request, context):
    context.abort(grpc.StatusCode.UNAVAILABLE, "gone")


@pytest.mark.parametrize(
    ("answers", "error"),
    [(lies, IntegrityError), (omits, IntegrityError), (stalls, Unavailable), (dies, Unavailable)],
)
def test_a_solver_that_misbehaves_gives_an_error(services, answers, error):
    rng = np.random.default_rng(0)
    with (
        solver_that(answers) as address,
        closing(Client(services.location, Key.generate(), solver_address=address, timeout_s=2)) as client,
        pytest.raises(error),
    ):
        outsource(client, [TransportDisguise(transport(rng, 4, 4)) for _ in range(4)])
