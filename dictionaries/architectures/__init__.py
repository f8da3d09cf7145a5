"""The sae_lens architectures that qktrace adds."""
