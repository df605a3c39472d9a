"""Which signals stop a run, and which leave its stopping alone."""

import signal

import pytest

from fsray.engine.interrupts import interruptible, raise_if_asked, uninterrupted


@pytest.fixture(autouse=True)
def terminal():
    """A background job starts with Ctrl-C ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def interrupts(action, *arguments):
    try:
        action(*arguments)
    except KeyboardInterrupt:
        return True
    return False


@pytest.mark.parametrize("first", [signal.SIGINT, signal.SIGTERM])
def test_only_ctrl_c_cuts_a_stop_short(first):
    with interruptible():
        assert interrupts(signal.raise_signal, first)
        assert not interrupts(signal.raise_signal, signal.SIGTERM)
        assert interrupts(signal.raise_signal, signal.SIGINT)


def test_a_signal_while_ray_starts_waits_and_is_not_lost():
    with interruptible():
        with uninterrupted():
            assert not interrupts(signal.raise_signal, signal.SIGTERM)
        assert interrupts(raise_if_asked)
    assert not interrupts(raise_if_asked)
