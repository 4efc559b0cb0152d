"""The threading rule, with a scripted model."""

import asyncio
import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pyllmtp import Completion, PyllmtpError
from pyllmtp.decode.engine_loop import AsyncStream, EngineLoop
from pyllmtp.decode.engine_thread import Shutdown
from pyllmtp.decode.output import OutputQueue
from pyllmtp.decode.scheduler import MAX_UNREAD_CHUNKS
from tests.decode.fakes import ANSWER, Rig, make_request

LONG_ANSWER = ANSWER * 50


def start(answer=ANSWER, survives_fork=False, **options):
    """A rig, its running loop, and an event that is set when the loop shuts down."""
    rig, shut_down = Rig(answer, **options), threading.Event()
    return rig, EngineLoop(rig.scheduler, Shutdown(shut_down.set), survives_fork), shut_down


def stream(loop, **fields):
    request = make_request(max_tokens=9999, **fields)
    output = OutputQueue(request.new_stats())
    with loop.submitted([request], [output]):
        yield from loop.read(request, output, lambda: None)


def complete(loop, **fields):
    return Completion.of(stream(loop, **fields)).text


async def complete_async(loop):
    return Completion.of([chunk async for chunk in AsyncStream(loop, make_request())]).text


def test_threads_and_tasks_share_one_engine_thread():
    rig, loop, _ = start(n_slots=3)
    verify, threads = rig.model.verify, set()
    rig.model.verify = lambda *a: threads.add(threading.current_thread().name) or verify(*a)

    def ask(i):
        return complete(loop, prompt=[i + 1, 58]) if i % 2 else asyncio.run(complete_async(loop))

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(ask, range(200))) == {ANSWER.decode()}
    assert threads == {"pyllmtp-engine"} and loop.load == (0, 0)


def test_a_reader_that_returns_wakes_the_paused_engine():
    _, loop, _ = start(LONG_ANSWER)
    chunks = stream(loop)
    first = next(chunks)
    (output,) = loop._open_outputs
    while output.n_unread < MAX_UNREAD_CHUNKS:
        time.sleep(0.001)
    assert loop.call_between_requests(lambda: loop.load) == (0, 1)
    assert Completion.of([first, *chunks]).text == LONG_ANSWER.decode()


def test_errors_reach_the_caller_and_the_thread_lives_on():
    def fail_once(*_):
        del rig.model.verify
        raise SystemExit("not even an Exception")

    rig, loop, _ = start()
    rig.model.verify = fail_once
    with pytest.raises(SystemExit):
        complete(loop)
    with pytest.raises(ZeroDivisionError):
        loop.call_between_requests(lambda: 1 / 0)
    assert complete(loop) == ANSWER.decode()


def test_close_waits_for_a_thread_that_is_using_the_model():
    _, loop, shut_down = start()
    closer = threading.Thread(target=loop.close)
    with loop.using_model():
        assert complete(loop) == ANSWER.decode()  # using the model holds up nobody
        closer.start()
        assert not shut_down.wait(0.1)
    closer.join()
    assert shut_down.is_set()
    with pytest.raises(PyllmtpError, match="closed"):
        complete(loop)


@pytest.mark.parametrize("interrupted", ["reading", "tokenizing"])
def test_close_in_a_signal_handler(interrupted):
    _, loop, shut_down = start(LONG_ANSWER)
    next(chunks := stream(loop))
    previous = signal.signal(signal.SIGUSR1, lambda *_: loop.close())
    try:
        if interrupted == "reading":
            signal.raise_signal(signal.SIGUSR1)
        else:
            with loop.using_model():
                signal.raise_signal(signal.SIGUSR1)
                assert not shut_down.is_set()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert shut_down.wait(60)
    with pytest.raises(PyllmtpError, match="closed during"):
        list(chunks)


def test_requests_that_race_with_close_all_end():
    def ask_until_closed(loop):
        with pytest.raises(PyllmtpError, match="closed"):
            while True:
                complete(loop)

    with ThreadPoolExecutor(4) as pool:
        for _ in range(20):
            _, loop, _ = start()
            askers = [pool.submit(ask_until_closed, loop) for _ in range(4)]
            complete(loop)
            loop.close()
            for asker in askers:
                asker.result(60)


def test_a_forgotten_loop_shuts_down_but_not_while_a_stream_needs_it():
    _, loop, shut_down = start(LONG_ANSWER)
    first = next(chunks := stream(loop))
    del loop
    gc.collect()
    assert Completion.of([first, *chunks]).text == LONG_ANSWER.decode()
    del chunks
    gc.collect()
    assert shut_down.is_set()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(("survives_fork", "exit_code"), [(True, 0), (False, 1)])
def test_a_forked_child_works_or_raises(survives_fork, exit_code):
    _, loop, _ = start(survives_fork=survives_fork)
    complete(loop)
    while not loop._thread.idle:
        time.sleep(0.001)
    if not (pid := os.fork()):
        code = 2
        try:
            signal.alarm(60)
            code = 0 if complete(loop) == ANSWER.decode() else 2
        except PyllmtpError as error:
            code = 1 if "forked" in str(error) else 2
        finally:
            os._exit(code)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == exit_code
