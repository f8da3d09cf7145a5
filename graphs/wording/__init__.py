"""All words for components and for reasons. The terminal, a task's results and the page show them."""
