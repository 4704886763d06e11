"""The YAML presets. Installed as `prism_configs`."""
