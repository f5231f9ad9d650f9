"""Renames an attribute throughout a loaded library, as a new release could, so the library still works."""

import gc
import sys
from types import CodeType, FunctionType


def _rename_in_code(code, names):
    def rename(value):
        if isinstance(value, CodeType):
            return _rename_in_code(value, names)
        return names.get(value, value) if isinstance(value, str) else value

    return code.replace(
        co_names=tuple(map(rename, code.co_names)), co_consts=tuple(map(rename, code.co_consts))
    )


def rename_attribute(monkeypatch, package, name):
    """Rename `name` in every function, class and module whose module name starts with `package`.

    `package` is a prefix, or a tuple of prefixes.
    """
    new_name = f"{name}_renamed"
    names = {name: new_name}
    owners = [module for module_name, module in list(sys.modules.items()) if module_name.startswith(package)]
    is_found = False
    for item in gc.get_objects():
        if type(item) is FunctionType and str(item.__globals__.get("__name__")).startswith(package):
            code = _rename_in_code(item.__code__, names)
            if code != item.__code__:
                monkeypatch.setattr(item, "__code__", code)
                is_found = True
        elif issubclass(type(item), type) and str(vars(item).get("__module__")).startswith(package):
            owners.append(item)
    for owner in owners:
        if name in vars(owner):
            monkeypatch.setattr(owner, new_name, vars(owner)[name], raising=False)
            monkeypatch.delattr(owner, name)
            is_found = True
        if name in (assigned := vars(owner).get("__static_attributes__", ())):
            monkeypatch.setattr(
                owner, "__static_attributes__", tuple(names.get(each, each) for each in assigned)
            )
    assert is_found, f"{package} has no {name}"
