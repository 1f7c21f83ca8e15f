"""`oneflash bench`: races oneflash against the other attention kernels that are installed."""
