"""A behaviour over many prompts: mean effects, routes, recurring QK pairs and faithfulness."""
