"""`pyrl report`: run folders as one HTML page. It only reads them, runs no config, and needs no torch."""
