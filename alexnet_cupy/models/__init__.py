"""Models are TOML files. The presets lie in this folder."""
