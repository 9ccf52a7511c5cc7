"""Which engines there are, which of them is current, and how one gets to where it serves."""
