"""What a build of flash-attn 3 left out. oneflash leaves out nothing."""

_FEATURES = (
    "BACKWARD SPLIT PAGEDKV APPENDKV LOCAL SOFTCAP PACKGQA FP16 FP8 VARLEN CLUSTER "
    "HDIM64 HDIM96 HDIM128 HDIM192 HDIM256 SM8x"
)

CONFIG = {
    "build_flags": {
        **{f"FLASHATTENTION_DISABLE_{feature}": False for feature in _FEATURES.split()},
        "FLASHATTENTION_ENABLE_VCOLMAJOR": True,
        "FLASH_ATTENTION_DISABLE_HDIMDIFF64": False,
        "FLASH_ATTENTION_DISABLE_HDIMDIFF192": False,
    }
}


def show() -> None:
    print(CONFIG)
