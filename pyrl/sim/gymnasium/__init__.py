"""Any Gymnasium or old gym env."""
