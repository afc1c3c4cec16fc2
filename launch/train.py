"""`deepspeed launch/train.py ARGS` is `zerotune train ARGS` on every rank."""

import sys

from zerotune.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
