"""The CPU back end's protocol under ThreadSanitizer: clean as it is, and caught with any ordering or wait removed."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent / "protocol"
SOURCES = Path(__file__).parents[1] / "csrc"
ATOMICS = ["32_load", "64_load", "32_store", "64_store", "32_fetch_add"]
AWAITED = ["ready", "done", "pulled", "activated", "restaged", "pushed"]
COUNTED = ["inputs_finished", "transfers_finished", "workers_exited"]
FAULTS = [(fault, word) for fault in ("release", "acquire") for word in AWAITED + COUNTED]
FAULTS += [("wait", word) for word in AWAITED]
RACE = "ThreadSanitizer: data race"


@pytest.fixture(scope="module")
def stress(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stress")
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-O2", "-g1", "-ffp-contract=off", f"-I{SOURCES}"]

    def compile_one(source):
        sanitizer = [] if source.name == "faults.cpp" else ["-fsanitize=thread"]
        subprocess.run([*compiler, *sanitizer, "-c", source, "-o", folder / f"{source.stem}.o"], check=True)
        return folder / f"{source.stem}.o"

    with ThreadPoolExecutor() as pool:
        objects = list(pool.map(compile_one, [*HERE.glob("*.cpp"), *SOURCES.glob("cpu/*.cpp")]))
    wraps = [f"-Wl,--wrap=__tsan_atomic{name}" for name in ATOMICS]

    def link(name, objects):
        subprocess.run([*compiler, "-fsanitize=thread", *objects, *wraps, "-o", folder / name], check=True)

    def link_with_faulty_relay(file, right, wrong):
        text, faulty = (SOURCES / "relay" / file).read_text(), folder / "faulty"
        assert right in text
        shutil.copytree(SOURCES / "relay", faulty / "relay", dirs_exist_ok=True)
        (faulty / "relay" / file).write_text(text.replace(right, wrong))
        source = ["-fsanitize=thread", f"-iquote{faulty}", "-c", SOURCES / "cpu/relay.cpp"]
        subprocess.run([*compiler, *source, "-o", faulty / "relay.o"], check=True)
        link("faulty_stress", [faulty / each.name if each.stem == "relay" else each for each in objects])

    link("stress", objects)
    # Older sanitizers cannot start under the wide address randomization of newer kernels.
    fixed_addresses = ["setarch", "-R"] if subprocess.run(["setarch", "-R", "true"]).returncode == 0 else []

    def run(*arguments, relay_fault=None):
        if relay_fault:
            link_with_faulty_relay(*relay_fault)
        command = [*fixed_addresses, folder / ("faulty_stress" if relay_fault else "stress"), *map(str, arguments)]
        environment = os.environ | {"TSAN_OPTIONS": "halt_on_error=1 history_size=7"}
        return subprocess.run(command, capture_output=True, text=True, env=environment)

    return run


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_no_race(stress, seed):
    result = stress(50, seed)
    assert (result.returncode, result.stderr, result.stdout) == (0, "", "50 calls on 3 ranks\n")


@pytest.mark.parametrize(("fault", "word"), FAULTS)
def test_a_fault_is_a_race(stress, fault, word):
    """It stops at the first report, which usually comes within a few calls."""
    errors = stress(500, 1, fault, word).stderr
    # With no wait, a wrong result may come before the second of the racing accesses.
    assert RACE in errors or (fault == "wait" and "Wrong result" in errors)


def test_without_the_wait_for_offsets_the_results_are_wrong(stress):
    errors = stress(500, 1, "wait", "offsets").stderr
    assert any(sign in errors for sign in ("Wrong result", RACE, "Failed: rank"))


@pytest.mark.parametrize(("ranks_per_node", "ranks"), [(1, 3), (2, 6), (3, 6)])
def test_no_race_between_nodes(stress, ranks_per_node, ranks):
    result = stress(30, 1, ranks_per_node)
    assert (result.returncode, result.stderr, result.stdout) == (0, "", f"30 calls on {ranks} ranks\n")


# In a file of the relay, the right text and a wrong one. With one rank a node, each has two experts and so two phases.
RELAY_FAULTS = {
    "no fence": (3, "sender.h", "at_.link.fence();", ""),
    "no wait for the header": (3, "header.h", "at.link.have_reached(&at.signals(hop).header, 1, at.number)", "true"),
    "no wait for one carrier": (3, "proxy.h", "= at_.call.num_carriers(),", "= at_.call.num_carriers() - 1,"),
    "no wait for its own tokens": (3, "carrier.h", "is_ready_ = false", "is_ready_ = true"),
    "no wait for the routes": (3, "carrier.h", "await_partners_tokens() && ", ""),
    "no wait for an expert": (3, "carrier.h", "await_experts(expert + 1)", "true"),
    "no wait for done": (3, "carrier.h", "if (!await_experts(and_done())) return false;", ""),
    "no wait for tiles": (1, "proxy.h", "= await_tiles(tile)", "= (++tile, rows_left)"),
    "a phase passes for all": (1, "proxy.h", "Step::last_phase_in(reached)", "0"),
    # These two could do no harm unless pulls began before the last phase, and a small call's results left before done.
    "a token in a late phase": (1, "carrier.h", "phase = greater(phase, ", "phase = greater(-1, "),
    "a small call's first expert passes for all": (
        1,
        "proxy.h",
        "announce_experts_done(expert)",
        "announce_experts_done(at_.call.routing.num_tokens < 10 ? 2 : expert)",
    ),
}


@pytest.mark.parametrize("fault", RELAY_FAULTS)
def test_a_fault_in_the_relay_is_caught(stress, fault):
    ranks_per_node, *edit = RELAY_FAULTS[fault]
    errors = stress(200, 1, ranks_per_node, relay_fault=edit).stderr
    assert any(sign in errors for sign in ("Wrong result", RACE, "Failed: rank"))
