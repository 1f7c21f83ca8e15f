"""Names oneflash when a program has taken `import flash_attn` for a GPU, and died of it."""

from __future__ import annotations

import sys
import traceback

NO_GPU = (
    "Some programs take `import flash_attn` to mean that there is a GPU, and then fail an "
    "assertion. oneflash provides that module: run `oneflash aliases off` to hide it."
)


def explain_at_exit() -> None:
    error, torch = getattr(sys, "last_value", None), sys.modules.get("torch")
    if not isinstance(error, AssertionError) or not torch or torch.cuda.is_available():
        return
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if frames and any("flash_attn" in name.lower() for name in frames[-1].f_globals):
        print(f"oneflash: {NO_GPU}", file=sys.stderr)
