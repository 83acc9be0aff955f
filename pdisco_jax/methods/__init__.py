"""The part discovery methods: each one's head, losses, stages, settings and variants."""
