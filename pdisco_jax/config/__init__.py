"""A run's settings: those that every method shares, and each method's own."""

from pdisco_jax.config.config import Config, default_config
from pdisco_jax.config.settings import Setting

__all__ = ["Config", "Setting", "default_config"]
