"""Speed, measured on random weights and drawn images."""
