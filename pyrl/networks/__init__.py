"""Networks, action heads and the policy."""
