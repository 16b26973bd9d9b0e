"""The search for tiles, waves and stages that fit the device."""
