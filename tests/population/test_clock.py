"""The virtual clock, absent clients, traces and FedBuff."""

import itertools

import numpy as np
import pytest
from conftest import SLOPE, clients_of, custom, data_of, position, rounds_of, sampler_of, slopes, some
from hypothesis import given, strategies as st

from simulator.config.config import GROUPS
from simulator.errors import ConfigError, RunError
from simulator.notes import Notes
from simulator.population.flights import run_until
from simulator.population.trace import read_trace

INSTANT = "system.bandwidth=1e30"


@pytest.fixture
def trace(tmp_path):
    def trace(*lines, encoding="utf-8"):
        (path := tmp_path / "trace.csv").write_bytes("\n".join(lines).encode(encoding))
        return f"system.trace={path}"

    return trace


@pytest.fixture
def three(npz, trace):
    """Clients that move by 1, 10 and 100 in each of four steps, and take 1 + 1, 2 + 2 and 8 + 1 seconds."""
    data = slopes(npz, np.repeat([[-0.01, 0], [-0.1, 0], [-1, 0]], 4, 0), np.arange(3).repeat(4))
    return f"{data} {SLOPE} local.lr=100 " + trace("client,speed,bandwidth", "0,4,16", "1,2,8", "2,0.5,16")


def history(overrides, rounds, *keys):
    states = itertools.islice(rounds_of(overrides), 1, rounds + 1)
    return np.array([[position(state)[0], *(fed.metrics[key] for key in keys)] for fed, _, state in states])


@pytest.mark.parametrize(
    ("overrides", "update", "seconds", "clients"),
    [
        ("", 4 * 111 / 3, 9, 3),
        ("system.deadline=20", 4 * 111 / 3, 9, 3),
        ("system.deadline=5.5 system.partial_work=drop", 4 * 11 / 2, 5.5, 2),
        ("system.deadline=0.5", 0, 0.5, 0),
        ("system.deadline=5.5", (4 * 11 + 2 * 100) / 3, 5, 3),
        ("system.deadline=2.6 system.partial_work=keep", (4 + 10) / 2, 2.6, 2),
        ("clients_per_round=2 system.over_selection=0.5", 4 * 11 / 2, 4, 2),
        ("clients_per_round=2 system.over_selection=0.5 system.deadline=3 system.partial_work=drop", 4, 3, 1),
    ],
)
def test_a_round_waits_for_its_slowest_client_or_its_deadline(three, overrides, update, seconds, clients):
    found = history(f"{three} {overrides}", 2, "clock/seconds", "train/clients", "bytes/down")
    assert found == pytest.approx(np.array([[t * update, t * seconds, clients, 3 * 8] for t in (1, 2)]))


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, kind in GROUPS["algorithm"].items()
        if name not in ("custom", "centralized") and "deadline" not in kind.refuses
    ],
)
def test_who_is_late_is_judged_by_the_time_that_a_client_really_takes(name):
    common = f"{some(name)} partition.clients=4 system.partial_work=drop system.speed_spread=1 system.bandwidth=1e4"
    common += " compression=qsgd" * (
        name != "local" and "compression" not in GROUPS["algorithm"][name].refuses
    ) + " algorithm.personal_epochs=2" * (name == "ditto")

    def first_round(deadline):
        return next(itertools.islice(rounds_of(f"{common} system.deadline={deadline}"), 1, None))[0].metrics

    seconds = first_round("null")["clock/seconds"]
    assert [first_round(seconds * factor)["train/clients"] for factor in (1 + 1e-9, 1 - 1e-9)] == [4, 3]


def test_traits_follow_their_distributions():
    clock = sampler_of(
        1, 1, speed=50, speed_spread=0.7, bandwidth_spread=2, availability=0.2, availability_spread=1
    ).clock
    speed, bandwidth, chance = (
        clock.trait(key, np.arange(20_000), 0) for key in ("speed", "bandwidth", "availability")
    )
    logs = np.log([speed / 50, bandwidth / 1e6, chance / (1 - chance) * 4])
    assert logs.mean(1) == pytest.approx([0, 0, 0], abs=0.04)
    assert np.cov(logs) == pytest.approx(np.diag([0.49, 4, 1]), rel=0.03, abs=0.04)
    online = np.array([clock.online(np.arange(50), 600 * period) for period in range(2000)])
    assert online.mean(0) == pytest.approx(chance[:50], abs=0.04)
    assert (clock.online(np.arange(50), 599) == online[0]).all()


@given(st.integers(1, 60), st.integers(1, 60), st.floats(0.02, 1), st.floats(0, 1e6), st.integers(1, 99))
def test_a_cohort_is_as_full_as_the_online_clients_allow(clients, wanted, availability, now, number):
    sampler = sampler_of(clients, wanted, availability=availability, period=0.1)
    draw = sampler.draw(number, now, None)
    online = np.flatnonzero(sampler.clock.online(np.arange(clients), draw.start))
    assert len(set(draw.cohort.clients) & set(online)) == len(draw.cohort) == min(wanted, len(online)) > 0
    assert (draw.start == now) == sampler.clock.online(np.arange(clients), now).any()


def test_clients_drop_out_at_their_rate_from_the_usual_cohort():
    usual, failing = sampler_of(500, 100), sampler_of(500, 100, client_dropout=0.3)
    draws = [failing.draw(number, 0, None) for number in range(50)]
    assert np.mean([len(draw.asked) - len(draw.cohort) for draw in draws]) == pytest.approx(30, abs=2)
    assert set(draws[7].cohort.clients) < set(usual.draw(7, 0, None).cohort.clients)


def test_a_round_with_no_arrivals_changes_nothing(run):
    result = run("rounds=2 system.client_dropout=1 server=adam")
    assert result.model_bytes == run("rounds=0").model_bytes
    assert "warning: no client has reported for 2 rounds" in result.log


def test_the_server_waits_for_a_traced_client_and_says_when_none_will_come(npz, trace):
    lines = "time,client,availability,speed", "0,0,1,1", "2,0,0,1", "0,1,0,1", "50,1,1,0.25", "55,1,0,1"
    overrides = f"{slopes(npz, [[-1, 0], [-10, 0]], [0, 1])} {SLOPE} {INSTANT} {trace(*lines)}"
    for algorithm in ("fedavg", "fedbuff algorithm.buffer=1"):
        found = history(f"{overrides} algorithm={algorithm}", 4, "clock/seconds")
        assert found.tolist() == [[1, 1], [2, 2], [12, 54], [22, 58]]
        with pytest.raises(RunError, match="comes online after 58 simulated seconds"):
            history(f"{overrides} algorithm={algorithm}", 5)


def test_a_run_whose_trace_ends_keeps_its_rounds(run, npz, trace, tmp_path):
    common = slopes(npz, [[-1, 0]], [0]), SLOPE, INSTANT, trace("time,client,availability,speed", "0,0,1,1", "3,0,0,1")
    with pytest.raises(RunError, match="comes online after 3"):
        run(*common, folder=tmp_path / "run")
    assert position(run("resume=true rounds=3", folder=tmp_path / "run")) == [3, 0]


def test_a_round_without_reports_does_not_stop_the_clock():
    sampler, now, reported = sampler_of(10, 10, availability=0.15, client_dropout=0.7, period=1), 0, set()
    for number in range(200):
        draw = sampler.draw(number, now, None)
        assert len(draw.cohort) or draw.end > now
        now, reported = draw.end, reported | set(draw.cohort.clients)
    assert len(reported) == 10


def test_over_selection_favours_no_id_among_equals():
    sampler = sampler_of(20, 10, over_selection=0.3)
    cohorts = [sampler.draw(number, 0, lambda cohort, _: np.ones(len(cohort))).cohort.clients for number in range(500)]
    assert np.bincount(np.concatenate(cohorts)) == pytest.approx(np.full(20, 250), abs=40)


def test_under_privacy_no_clients_data_moves_the_clock(npz):
    private = "privacy=gaussian privacy.noise_multiplier=0 system.availability=0.3 system.period=1 system.deadline=2"
    for size in (1, 150, 900):
        data = slopes(npz, np.zeros((size + 1, 2)), [0] + [1] * size)
        assert history(f"{data} {SLOPE} local.batch_size=999 {private}", 4, "clock/seconds")[:, 1].tolist() == [
            2,
            4,
            6,
            8,
        ]


def test_a_changed_trace_is_refused_on_resume(run, three, trace):
    result = run(three, "rounds=1")
    trace("client,speed,bandwidth", "0,4,16", "1,2,8", "2,0.6,16")
    with pytest.raises(ConfigError, match=r"hash of system\.trace"):
        run("resume=true rounds=2", folder=result.path)


@pytest.mark.parametrize(
    ("lines", "encoding"),
    [
        (["client,speed,remarks", "0,1.5,old", "1,2000,"], "utf-8"),
        (["Devices", "", " Speed ;CLIENT\r", "2 000;1,0\r", "\r", "1,5;0\r"], "utf-16"),
        (["client\tspeed", "0.0\t1.5", "1.0\t2e3"], "utf-8-sig"),
    ],
)
def test_a_trace_is_read_as_people_save_it(trace, lines, encoding):
    found = read_trace(trace(*lines, encoding=encoding).partition("=")[2], data_of("partition.clients=2")[0], Notes())
    assert found.at("speed", np.arange(2), 5).tolist() == [1.5, 2000]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,speed 0,1 1,1", "has no such column"),
        ("client,bandwith 0,1 1,1", "unknown column 'bandwith'. Did you mean bandwidth"),
        ("client,time 0,0 1,0", "needs a column named speed"),
        ("client,speed", "has no rows"),
        ("client,speed 0,1", "client 1 has no row"),
        ("client,speed,time 0,1,0 1,1,5", "client 1 has no row at time 0"),
        ("client,speed 0,1 1,1 2,1", "line 4, column client: '2' is none of the clients"),
        ("client,speed 0,1 1,1 0,2", "line 4: repeats client 0"),
        ("client,speed 0,fast 1,1", "line 2, column speed: 'fast' is not a number"),
        ("client,speed 0,1 1,", "line 3, column speed: '' is not a number"),
        ("client,speed 0,1 1,0", "line 3, column speed: 0 must be above 0"),
        ("client,availability 0,80 1,1", "80 must be from 0 to 1"),
    ],
)
def test_a_wrong_trace_is_explained(trace, text, message):
    with pytest.raises(ConfigError, match=message):
        next(rounds_of(f"partition.clients=2 {trace(*text.split())}"))


def test_a_written_out_trace_gives_known_staleness_and_weights(three):
    # Client 0 arrives at 2, 4, 6, 8 and 10, client 1 at 4 and 8, and client 2 at 9. Their updates are 4, 40 and 400.
    found = history(f"{three} algorithm=fedbuff algorithm.buffer=1", 8, "clock/seconds", "train/staleness")
    staleness, updates = np.array([0, 0, 2, 0, 0, 2, 6, 1]), np.array([4, 4, 40, 4, 4, 40, 400, 4])
    assert found[:, 1:].T.tolist() == [[2, 4, 4, 6, 8, 8, 9, 10], staleness.tolist()]
    assert found[:, 0] == pytest.approx(np.cumsum(updates / np.sqrt(1 + staleness)))


def test_the_buffer_is_the_divisor_and_a_stale_client_trains_from_its_own_version(npz, trace):
    # One step at rate 1/2 goes half way to the client's optimum: 8, 16 or 48. Client 2 arrives at 3, from version 0.
    data = slopes(npz, [[1, 8], [1, 16], [1, 48]], range(3))
    overrides = f"{data} {custom('Quadratic')} {INSTANT} {trace('client,speed', '0,0.5', '1,0.5', '2,0.333')}"
    found = history(f"{overrides} local.lr=0.5 algorithm=fedbuff algorithm.buffer=2 algorithm.staleness=1", 2)
    assert found[:, 0] == pytest.approx([(4 + 8) / 2, 6 + (24 / 2 + 1) / 2])


@pytest.mark.parametrize(("sizes", "cohort"), [([5, 9, 3, 12, 7], 5), ([6] * 12, 4)])
def test_with_equal_speeds_and_a_buffer_of_all_fedbuff_is_unweighted_fedavg(run, npz, sizes, cohort):
    common = npz(**clients_of(sizes)), custom("Normed"), f"rounds=4 local.batch_size=4 clients_per_round={cohort}"
    buffered = run(*common, f"algorithm=fedbuff algorithm.buffer={cohort}")
    plain = run(*common, "aggregator.weighting=uniform")
    assert buffered.model_bytes == plain.model_bytes
    for key in ("clock/seconds", "bytes/up", "bytes/down"):
        assert buffered.summary[key] == pytest.approx(plain.summary[key])


def test_only_the_versions_in_flight_are_kept():
    most = 0
    for _, _, state in itertools.islice(rounds_of("+experiment=fedbuff algorithm.buffer=1 local.epochs=1"), 80):
        assert set(state["versions"]) == {version for _, _, version, _, _ in state["flights"]}
        most = max(most, len(state["versions"]))
    assert 10 < most < 20


@given(st.integers(1, 12), st.data(), st.floats(0.1, 1), st.floats(0, 0.8))
def test_flights_keep_to_the_concurrency_and_the_clock(clients, data, availability, dropout):
    wanted, count = (data.draw(st.integers(1, clients)) for _ in range(2))
    sampler = sampler_of(clients, wanted, availability=availability, client_dropout=dropout, period=2)
    flights, now = [], 0
    for number in range(1, 6):
        arrivals = run_until(sampler, flights, count, number, now, lambda cohort, _: 1.0 + cohort.clients % 3)
        everyone = [*arrivals.cohort.clients, *(flight[1] for flight in arrivals.flights)]
        assert len(set(everyone)) == len(everyone) == count + len(arrivals.flights) < count + wanted
        assert now <= arrivals.now <= min([arrivals.now, *(flight[0] for flight in arrivals.flights)])
        assert (arrivals.versions < number).all()
        flights, now = arrivals.flights, arrivals.now


def test_with_uneven_speeds_fedbuff_reaches_an_accuracy_sooner(run):
    def seconds(overrides):
        metrics = run("+experiment=fedbuff", overrides).metrics
        return next(row["clock/seconds"] for row in metrics if row["test/accuracy"] >= 0.8)

    assert seconds("rounds=80") < seconds("algorithm=fedavg rounds=30") / 2
