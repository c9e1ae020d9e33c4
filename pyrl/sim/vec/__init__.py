"""Vector envs, and the supervised processes behind them."""
