"""What everything else stands on: checks of arguments, devices, process groups and waiting."""
