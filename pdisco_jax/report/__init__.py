"""What people look at: pictures, progress and logs."""
