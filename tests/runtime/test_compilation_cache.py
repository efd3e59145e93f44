import os
import subprocess
import sys
from compression import zstd

import pytest

PROGRAM = """
import jax
from yolo_jax.runtime.compilation_cache import enable_compilation_cache
with enable_compilation_cache():
    print(jax.jit(lambda x: x + 1)(1))
"""


def test_corrupt_entry_is_detected_and_recompiled_silently(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_COMPILATION")}
    environment |= {"YOLO_JAX_CACHE": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}

    def run_program():
        result = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True)
        assert (result.stdout, result.stderr) == ("2\n", "")

    run_program()
    (entry_path,) = (tmp_path / "compiled").glob("jit__lambda*")
    frame = bytearray(entry_path.read_bytes())
    frame[-1] ^= 1
    with pytest.raises(zstd.ZstdError, match="checksum"):
        zstd.decompress(frame)
    entry_path.write_bytes(frame)
    run_program()
    assert zstd.decompress(entry_path.read_bytes())
