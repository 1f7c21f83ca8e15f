#!/bin/sh
# What a release needs from Debian 12 or Ubuntu, besides Python and micromamba. Run it as root.
set -eu
apt-get update -qq
# The Arm compiler is here for its C library, which Python loads under qemu.
apt-get install -y -qq --no-install-recommends \
  git make g++ wine wine64 qemu-user g++-aarch64-linux-gnu
