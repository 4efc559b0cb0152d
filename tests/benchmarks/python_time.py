"""Measures the CPU time of a round that is spent outside llama.cpp.

As a script it takes a model's path, and answers each line of JSON on standard input with one
measurement. It uses only what every version of pyllmtp has, so that two can be compared.
"""

import json
import sys
from threading import get_ident
from time import thread_time

from pyllmtp import Engine
from pyllmtp.llama import native


class TimedCalls:
    """Stands in for the native library, and adds up the time inside its functions."""

    def __init__(self, set_attribute=setattr):
        self.ballast = b""  # read after each pass, to evict Python from the CPU's caches
        self._native_seconds = 0.0
        self._python_clock = []  # its reading at the end of each verify
        self._decoding_thread = None
        for name, module in list(sys.modules.items()):
            if name.startswith("pyllmtp.llama.") and module is not native and "lib" in vars(module):
                set_attribute(module, "lib", self)

    def __getattr__(self, name):
        member = getattr(native.lib, name)

        def timed(*arguments):
            started = thread_time()
            result = member(*arguments)
            if name in ("mtp_verify", "llama_get_logits"):  # the second is older versions'
                self.ballast.find(1)
                self._python_clock.append(started - self._native_seconds)
                self._decoding_thread = get_ident()
            self._native_seconds += thread_time() - started
            return result

        setattr(self, name, timed if callable(member) else member)
        return getattr(self, name)

    def microseconds_a_round(self, engine, prompt, streamed=True, **request):
        """The time on the decoding thread, plus the reader's if that is another thread."""
        self._python_clock.clear()
        reader_seconds = 0.0
        if streamed:
            next(stream := engine.stream(prompt, **request))
            started = thread_time()
            stats = list(stream)[-1].stats
            if self._decoding_thread != get_ident():
                reader_seconds = thread_time() - started
        else:
            stats = engine.generate(prompt, **request).stats
        seconds = self._python_clock[-1] - self._python_clock[0] + reader_seconds
        return 1e6 * seconds / (stats.rounds - 1)


if __name__ == "__main__":
    with Engine(sys.argv[1], n_ctx=2048, n_threads=2, devices="none") as engine:
        calls = TimedCalls()
        for line in sys.stdin:
            print(calls.microseconds_a_round(engine, **json.loads(line)), flush=True)
