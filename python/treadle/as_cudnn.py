"""Makes `import cudnn` give treadle, for programs written for the original.

Import this module first, or use `pytest -p treadle.as_cudnn` or `python -m treadle.as_cudnn script.py [arguments]`.
"""

import importlib.machinery
import importlib.util
import runpy
import sys
from pathlib import Path

import treadle


def _install() -> None:
    if (present := sys.modules.get("cudnn")) is not None:
        if getattr(present, "pygraph", None) is treadle.pygraph:
            return
        raise ImportError("another cudnn is already imported; import treadle.as_cudnn before it")
    alias = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("cudnn", None, is_package=True))
    names = {name: value for name, value in vars(treadle).items() if not name.startswith("__")}
    version = treadle._dotted(treadle._compiled_module.API_LEVEL)
    vars(alias).update(names, __version__=version, __file__=treadle.__file__, __all__=treadle.__all__)
    vars(alias).update(__path__=treadle.__path__, __getattr__=treadle.__getattr__)
    sys.modules["cudnn"] = alias
    for name in ("_compiled_module", "datatypes", "graph", "wrapper"):
        sys.modules[f"cudnn.{name}"] = sys.modules[f"treadle.{name}"]


def _run_script() -> None:
    del sys.argv[0]
    if not sys.argv:
        sys.exit(__doc__)
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    runpy.run_path(sys.argv[0], run_name="__main__")


_install()
if __name__ == "__main__":
    _run_script()
