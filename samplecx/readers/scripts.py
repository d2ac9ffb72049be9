"""Thread-safe execution of a user's Python file, after which `sys.stdout` and `sys.modules` are restored."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType

from samplecx.readers.base import convert_user_error

_MODULE_NAME = "samplecx_model"


class _RoutedStdout:
    """A stdout proxy that redirects script threads' output to stderr, and all output once it is uninstalled."""

    def __init__(self) -> None:
        self.original = sys.stdout

    def __getattr__(self, name: str) -> object:
        is_script_thread = any(thread == threading.get_ident() for thread, _ in _script_registry.scripts)
        return getattr(self.original if sys.stdout is self and not is_script_thread else sys.stderr, name)


class _ScriptRegistry:
    """The registry of scripts that are executing in any thread."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.scripts: list[tuple[int, ModuleType | None]] = []  # the thread, and the module that it executes
        self.stdout: _RoutedStdout | None = None

    def update_process_state(self) -> None:
        """Redirect stdout and register the module (for `dataclass`) only during a script, so it pickles by value."""
        if modules := [module for _, module in self.scripts if module]:
            sys.modules[_MODULE_NAME] = modules[-1]
        else:
            sys.modules.pop(_MODULE_NAME, None)
        if self.scripts and self.stdout is None:
            sys.stdout = self.stdout = _RoutedStdout()
        elif not self.scripts and self.stdout is not None:
            sys.stdout = self.stdout.original
            self.stdout = None

    def reset_after_fork(self) -> None:
        self.lock = threading.Lock()
        self.scripts = [script for script in self.scripts if script[0] == threading.get_ident()]
        self.update_process_state()


_script_registry = _ScriptRegistry()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_script_registry.reset_after_fork)


@contextmanager
def enter_script_context(path: Path, module: ModuleType | None = None) -> Iterator[None]:
    """Make the sibling modules of `path` importable, redirect its stdout to stderr, and convert its errors."""
    directory = str(path.resolve().parent)
    script = threading.get_ident(), module
    with _script_registry.lock:
        if directory not in sys.path:
            sys.path.append(directory)
        _script_registry.scripts.append(script)
        _script_registry.update_process_state()
    try:
        yield
    except (Exception, SystemExit) as error:
        raise convert_user_error(f"{path} failed", error) from error
    finally:
        with _script_registry.lock:
            _script_registry.scripts.remove(script)
            _script_registry.update_process_state()


def run_file(path: Path) -> dict[str, object]:
    """Run `path` and return its globals. `runpy` would swap `sys.argv[0]` and `sys.modules` with no thread safety."""
    spec = ModuleSpec(_MODULE_NAME, SourceFileLoader(_MODULE_NAME, str(path)))
    module = module_from_spec(spec)
    module.__file__ = str(path)
    with enter_script_context(path, module):
        exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    return vars(module)
