"""What is built on the runner's results: predictions, scores and exports."""
