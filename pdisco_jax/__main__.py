"""`python -m pdisco_jax`, which is the same as `pdisco`."""

import sys

from pdisco_jax import cli

sys.exit(cli.main())
