"""`attnsel run` puts this folder on PYTHONPATH. Any Python may load it, so it can fail no one."""

import os
import sys

_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [each for each in sys.path if os.path.abspath(each) != _folder]
try:
    from importlib.machinery import SourceFileLoader

    _loader = SourceFileLoader("attnsel_wait", os.path.join(os.path.dirname(_folder), "wait.py"))
    _wait = type(sys)(_loader.name)
    _wait.__file__ = _loader.path
    _loader.exec_module(_wait)
    _wait.install()
except Exception:
    pass

# The user's own. Python ignores the ImportError if there is none.
del sys.modules[__name__]
__import__(__name__)
