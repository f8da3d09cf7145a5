"""The sae_lens architectures that qktrace adds, and the adapters that make any of them a `Dictionary`."""
