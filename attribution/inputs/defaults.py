"""Defaults that the Python API and the commands share. `--help` shows them without importing torch."""

MAX_NODES = 1000
STEPS = 5  # of integrated gradients, before any are added
LEADING_HEADS = 10
HELD_OUT = 0.5
RANK = 4  # of a head's subspace
MIN_USABLE = 0.85  # of a task's rows
EXPAND_INPUTS = 20
ABLATIONS = 250
DTYPES = ("float32", "float64", "bfloat16", "float16")
DEVICE_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
SCALES = (1.0, 0.0, -1.0, -2.0)
CONTROLS = 8
DISTANCE = 1
LEAST_ATTENTION = 0.2
PRESET = "quick"
CACHE_GB = 16.0
ADAPTATION_TOKENS = 3000
LOSS_TOKENS = 1000
SCAN_TOKENS = 50_000
K = 32
DEMO_MODEL = "distilbert/distilgpt2"
DEMO_TOKENS = 25_000
DEMO_PROMPT = "I always loved visiting Aunt Sally. Whenever I was feeling sad, Aunt"
NEURONPEDIA = "https://www.neuronpedia.org"
