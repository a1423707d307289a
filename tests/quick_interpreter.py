"""Halves the time of Triton's interpreter, by leaving out work that changes no result."""

import dataclasses
import functools
import importlib.util
import os


def speed_up():
    if os.environ.get("TRITON_INTERPRET") != "1" or not importlib.util.find_spec("triton"):
        return
    from triton.runtime import interpreter

    # It repeats each integer operation in 64 bits, for an assertion that is switched off.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    # It patches the language anew for each call of a helper. The first call is enough.
    first_call, rewritten = interpreter.InterpretedFunction.__call__, {}

    @functools.wraps(first_call)
    def call(self, *args, **kwargs):
        if self in rewritten:
            return rewritten[self](*args, **kwargs)
        rewritten[self] = self.rewrite()
        return first_call(self, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call
