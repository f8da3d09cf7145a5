"""SAEs that were trained elsewhere."""
