import subprocess
import sys

SCRIPT = """
import sys
import yolo_jax as yj

assert "jax" not in sys.modules
for name in set(yj.__all__) - {"train"}:
    getattr(yj, name)
assert not {"tensorflow_datasets", "orbax.checkpoint", "grain"} & set(sys.modules)
yj.train

import jax

jax.config.update("jax_num_cpu_devices", 3)  # Raises if a backend has been initialized.
assert jax.device_count() == 3
"""


def test_import_is_lazy():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
