import os
import tempfile
from pathlib import Path

import jax
from hypothesis import settings

# Compiling is most of the suite's time, and many tests compile the same small programs.
CACHE = Path(os.environ.setdefault("FLJAX_CACHE_DIR", str(Path(tempfile.gettempdir()) / "fljax-test-cache")))
jax.config.update("jax_compilation_cache_dir", str(CACHE / "compiled"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

settings.register_profile("quick", max_examples=15, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
