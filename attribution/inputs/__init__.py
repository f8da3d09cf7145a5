"""What users give: prompts, tables, targets, defaults and limits. Nothing here imports torch."""
