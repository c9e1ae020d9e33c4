"""`pyrl doctor`: what works on this machine, and a remedy for what does not."""
