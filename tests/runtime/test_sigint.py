import os
import signal
import subprocess
import sys

import pytest

from tests.support.factories import write_file

SETUP = """
import gc, signal, time
from yolo_jax.runtime.sigint import install_sigint_handler
signal.signal(signal.SIGINT, signal.default_int_handler)
install_sigint_handler()
"""
SIGINT_IN_GC_CALLBACK = """
gc.callbacks.append(lambda *_: (gc.callbacks.clear(), signal.raise_signal(signal.SIGINT)))
gc.collect()
"""
MODULE_THAT_CATCHES_SIGINT = """
import signal
try:
    signal.raise_signal(signal.SIGINT)
except BaseException:
    pass
"""


@pytest.mark.parametrize("code", [SIGINT_IN_GC_CALLBACK, "import catches_sigint"], ids=["gc_callback", "import"])
def test_sigint_is_not_lost(code, tmp_path):
    write_file(tmp_path / "catches_sigint.py", MODULE_THAT_CATCHES_SIGINT)
    program = f"{SETUP}{code}\ntime.sleep(30)"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert result.returncode == -signal.SIGINT
