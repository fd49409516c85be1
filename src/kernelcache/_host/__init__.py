"""This process and its machine: settings, the device, import hooks and forks."""
