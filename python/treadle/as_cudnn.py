"""Makes `import cudnn` give treadle, for programs written for the original.

Import this module first, or use `pytest -p treadle.as_cudnn` or `python -m treadle.as_cudnn script.py [arguments]`.
"""

import importlib.abc
import importlib.machinery
import importlib.util
import re
import runpy
import sys
from pathlib import Path
from types import ModuleType

import treadle


class _Submodules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Gives treadle.x for cudnn.x: the same module, since a second copy would register its PyTorch ops again."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if not name.startswith("cudnn.") or importlib.util.find_spec(_own_name(name)) is None:
            return None
        return importlib.machinery.ModuleSpec(name, self)

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_own_name(module.__name__))


def _own_name(name: str) -> str:
    """The original has a package for each stand-alone GEMM."""
    if re.match(r"cudnn\.((discrete_)?(grouped_)?gemm|rmsnorm_rht_amax|sdpa$)", name):
        return "treadle.standalone"
    return "treadle" + name.removeprefix("cudnn")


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
    sys.modules["cudnn.graph"] = sys.modules["treadle.graph"]  # Importing it would hide the function of that name.
    sys.meta_path.insert(0, _Submodules())


def _run_script() -> None:
    del sys.argv[0]
    if not sys.argv:
        sys.exit(__doc__)
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    runpy.run_path(sys.argv[0], run_name="__main__")


_install()
if __name__ == "__main__":
    _run_script()
