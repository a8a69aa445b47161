"""The command line: flags in, reports out. Commands import what they need when they run, so `--help` is instant."""
