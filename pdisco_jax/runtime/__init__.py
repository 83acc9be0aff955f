"""Devices, hosts, files and errors. Nothing here knows of parts."""
