"""Saves that are killed, that fail, and that race."""

import itertools
import signal

import pytest

from support import saving_process
from support.saving_process import FAILED, SURVIVED, run, save_weights, stumble, weights
from support.stored import assert_same
from torch_lm_utils import external

every_mode = pytest.mark.parametrize("mode", ["embedded", "separate", "combined"])


def variant_at(path):
    """Which model the manifest holds, after checking that it holds all of it."""
    loaded = external.load(path)
    variant = int(loaded["own"][0])
    assert_same(loaded, weights(variant))
    return variant


def save_earlier_models(folder, mode):
    external.save(weights(1), folder / "other.json", mode=mode)
    external.save(weights(2), folder / "m.json", mode=mode)


def assert_nothing_lost_and_a_retry_succeeds(folder, mode):
    assert variant_at(folder / "other.json") == 1
    assert variant_at(folder / "m.json") in (2, 3)
    external.save(weights(3), folder / "m.json", mode=mode)
    assert variant_at(folder / "m.json") == 3
    assert not list(folder.rglob(".staging-*"))
    if mode == "embedded":
        external.prune(folder)
        assert len(list(folder.glob("*.safetensors"))) == 2


@pytest.mark.posix
@every_mode
@pytest.mark.parametrize("how", ["killed", "disk full"])
def test_a_save_can_stop_at_every_step(tmp_path, mode, how):
    exit_code = -signal.SIGKILL if how == "killed" else FAILED
    for step in itertools.count():
        folder = tmp_path / str(step)
        save_earlier_models(folder, mode)
        result = run(stumble, step, how, save_weights, 3, folder / "m.json", mode)
        assert_nothing_lost_and_a_retry_succeeds(folder, mode)
        if result == 0:
            break
        assert result in (exit_code, SURVIVED)  # Failing to tidy up is no error.
    assert step >= 5


@pytest.mark.posix
@every_mode
def test_a_write_that_fails_halfway_leaves_nothing_behind(tmp_path, mode):
    save_earlier_models(tmp_path, mode)
    before = sorted(tmp_path.rglob("*"))
    assert run(saving_process.save_within, tmp_path / "m.json", 3, mode, 5000) == FAILED
    assert sorted(tmp_path.rglob("*")) == before
    assert_nothing_lost_and_a_retry_succeeds(tmp_path, mode)


@pytest.mark.posix
def test_a_move_can_be_killed_at_every_step(tmp_path):
    for step in itertools.count():
        old, new = tmp_path / f"{step}/old/m.json", tmp_path / f"{step}/new/m.json"
        save_earlier_models(old.parent, "separate")
        result = run(stumble, step, "killed", external.move, old, new)
        if old.exists():
            external.move(old, new)
        assert (variant_at(old.with_name("other.json")), variant_at(new)) == (1, 2)
        if result == 0:
            break
        assert result == -signal.SIGKILL
    assert step >= 5


@every_mode
def test_two_processes_save_at_once(tmp_path, mode):
    barrier = saving_process.context.Barrier(2)
    processes = [
        saving_process.context.Process(
            target=saving_process.save_many, args=(tmp_path, variants, mode, barrier)
        )
        for variants in (range(8), range(8, 16))
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0]
    assert [variant_at(tmp_path / f"{variant}.json") for variant in range(16)] == list(range(16))
    assert variant_at(tmp_path / "contended.json") in (7, 15)
    if mode != "embedded":
        # The index lost no entry to the race.
        assert not any(
            external.save(weights(variant), tmp_path / "again.json").written for variant in range(16)
        )
