"""`python -m pdisco_jax.main --config=configs/cub.py`, which is the same as `pdisco train`."""

import sys

from pdisco_jax import cli

if __name__ == "__main__":
    sys.exit(cli.main(["train", *sys.argv[1:]]))
