"""The limit on memory is that of the process, or of its accelerator."""

import subprocess
import sys
import types

import jax
import pytest

from drmle_jax.runtime.memory import require_memory


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")
def test_the_limit_of_a_slurm_job_is_seen_even_after_the_main_thread_has_ended():
    script = """
import resource, sys, threading
from drmle_jax.runtime.memory import require_memory
resource.setrlimit(resource.RLIMIT_RSS, (2 * 10**9, 2 * 10**9))
def ask():
    threading.main_thread().join()
    require_memory(1e8, "A small job", "")
    print("distributed" in sys.modules)
    require_memory(1e9, "A large job", "")
    try:
        require_memory(2e9, "A job of all the memory", "Halve it.")
    except ValueError as error:
        print(error)
threading.Thread(target=ask).start()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    refusal = "A job of all the memory would need about 2.0 GB of memory, and there is room for 1.4. Halve it."
    assert done.stdout.splitlines() == ["False", refusal], done.stderr


def test_an_accelerator_has_its_own_limit_which_numpys_arrays_do_not_share(monkeypatch):
    card = types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": 80e9})
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    monkeypatch.setattr("distributed.system.memory_limit", lambda: 4e9)
    require_memory(70e9, "A sweep", "")
    with pytest.raises(ValueError, match="room for 80"):
        require_memory(90e9, "A sweep", "")
    with pytest.raises(ValueError, match="room for 3"):
        require_memory(70e9, "A table", "", on_host=True)
