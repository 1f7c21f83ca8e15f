"""What PyInstaller cannot see: the library, the aliases' metadata and what `activate` needs."""

from importlib.util import find_spec

from PyInstaller.utils.hooks import collect_submodules

from oneflash._abi import LIBRARY_PATH
from oneflash._activate import ALIAS_FOLDER, ALIASES, is_alias

binaries = [(str(LIBRARY_PATH), "oneflash/lib")]
# As source, for activate to put on the path. What they import is therefore hidden.
datas = [
    (str(path), str("oneflash" / path.parent.relative_to(ALIAS_FOLDER.parent)))
    for pattern in ("*/**/*.py", "*/*.dist-info/*")
    for path in ALIAS_FOLDER.glob(pattern)
]
left_out = ("_bench", "_pyinstaller", "jax", "_jax")  # a program that uses JAX imports ours by name
hiddenimports = collect_submodules("oneflash", lambda name: name.split(".")[-1] not in left_out)
hiddenimports += ["einops", "pkgutil"]

# The names that were on the path at the build are frozen like any package, with their metadata.
for group, (module, *_) in ALIASES.items():
    folder, spec = ALIAS_FOLDER / group, find_spec(module)
    if spec and is_alias(spec.origin):
        datas += [(str(info), info.name) for info in folder.glob("*.dist-info")]
        modules = (path.relative_to(folder).with_suffix("") for path in folder.rglob("*.py"))
        hiddenimports += [".".join(path.parts).removesuffix(".__init__") for path in modules]
