"""The sharded step, the loop round it, and evaluation."""
