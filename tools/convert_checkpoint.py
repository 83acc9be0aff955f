"""`python tools/convert_checkpoint.py SOURCE DEST`, which is the same as `pdisco convert`."""

import sys

from pdisco_jax import cli

if __name__ == "__main__":
    sys.exit(cli.main(["convert", *sys.argv[1:]]))
