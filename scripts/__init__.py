"""One thin file per command. Installed as `prism_scripts`."""
