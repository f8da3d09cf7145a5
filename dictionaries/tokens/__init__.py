"""Token features: measured directions for this token, for the token before it, and for the position."""
